//! `poolscope table`.

use poolscope_schema::Kind;
use poolscope_tests::viewed::*;

#[test]
fn the_six_columns_list_allocations_and_frees_with_the_totals_after_them() {
    let directory = tempfile::tempdir().unwrap();
    let mut script = training(None, 1);
    script.event(1, Kind::Failed, 99);
    script.save(SUCCESS, directory.path().join("t.pscope"));
    let expected = "Allocator_Instance\tIs_Allocate\tSeq_ID\tReq_Size\tCur_Alloc\tCur_Rsrv\n\
                    gpu:0\tAllocate\t5\t4194304\t7340032\t67108864\n\
                    gpu:0\tFree\t6\t4194304\t3145728\t67108864\n";
    assert_eq!(run(&directory, "table t.pscope --seq 5..").exits(0).stdout, expected);

    run(
        &directory,
        "table t.pscope --kind failed --columns kind,time,phase,step,stream,address -o t.csv",
    )
    .exits(0);
    let expected =
        "Is_Allocate,Time_us,Phase,Step,Stream,Address\nFailed,7000,backward,1,,0x1063\n";
    assert_eq!(read(&directory, "t.csv"), expected);
}

#[test]
fn a_table_read_and_written_again_has_the_same_rows() {
    let directory = directory();
    let paddle = "Allocator_Instance\tIs_Allocate\tSeq_ID\tReq_Size\tCur_Alloc\tCur_Rsrv\n\
                  94558\tFree\t0\t512\t1024\t4096\n\
                  94558\tAllocate\t3\t1000\t1024\t4096\n\
                  94777\tAllocate\t4\t9000\t2048\t16384\n\
                  94558\tFree\t3\t1024\t9240\t16384\n";
    run(&directory, "table t.pscope -o ours.tsv").exits(0);
    std::fs::write(directory.path().join("paddle.txt"), paddle).unwrap();
    for name in ["ours.tsv", "paddle.txt"] {
        assert_eq!(
            run(&directory, &format!("table {name}")).exits(0).stdout,
            read(&directory, name)
        );
    }
    assert_holds(
        &run(&directory, "summary paddle.txt").exits(0).stdout,
        &["the true peak may be higher"],
    );
}

#[test]
fn samples_are_written_as_they_were_read() {
    let directory = directory();
    let samples = "time_s,used_gb,available_gb,percent,marker\n\
                   0.00,2.531,22.742,10.0,\n\
                   0.50,7.125,17.250,31.8,load;warm up\n\
                   1.00,3.000,22.000,13.0,\n";
    std::fs::write(directory.path().join("samples.csv"), samples).unwrap();
    assert_eq!(run(&directory, "table samples.csv --samples").exits(0).stdout, samples);
    run(&directory, "table samples.csv").exits(2).remarks("add --samples");
    run(&directory, "table t.pscope --samples").exits(2).remarks("has no samples");

    run(&directory, "plot samples.csv -o samples.svg").exits(0);
    assert_holds(&read(&directory, "samples.svg"), &["Peak 6.64 GiB", "load; warm up"]);
}

#[test]
fn a_mark_after_the_last_sample_is_kept() {
    use poolscope_schema::{Body, note::Sample};
    let directory = tempfile::tempdir().unwrap();
    let mut script = Script::new(&[], Default::default());
    let sample = Sample {
        machine_used_bytes: Some(1_000_000_000),
        machine_available_bytes: Some(3_000_000_000),
        ..Sample::default()
    };
    script.note(Body::Sample(Box::new(sample))).seq = 250;
    script.note(Body::Mark { name: "=done".into() });
    script.save(SUCCESS, directory.path().join("t.pscope"));
    let csv = run(&directory, "table t.pscope --samples").exits(0).stdout;
    assert!(csv.ends_with("marker\n0.00,1.000,3.000,25.0,\n0.25,,,,'=done\n"), "{csv}");
}
