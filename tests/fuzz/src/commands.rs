//! Runs commands on a file.

use std::process::Command;

use poolscope::Reader;
use poolscope_tests::binary;

/// Each gets the file `input` as its last argument.
pub const COMMANDS: &[&str] = &[
    "summary --lifetimes",
    "summary --json --size 1.. --seq 2..",
    "summary --format markdown input",
    "table --columns all",
    "table --samples --columns all",
    "plot -o out.svg",
    "plot --log --samples --x time -o out.svg",
    "plot --ranks -o out.svg",
    "blocks -o out.svg",
    "blocks --at end --list all",
    "top --full",
    "top --since start --by phase",
    "top --at oom --by size --json",
    "why",
    "why --capacity 1GiB --json",
    "replay --quick --conf default --conf expandable_segments:True -o out.svg",
    "replay --conf max_split_size_mb:32",
    "trend -o out.svg",
    "trend --by events --rule thresholds --json",
    "trend --measure rss --by 1s",
    "diff input",
    "check --max-peak 1G --max-leaked 0 --max-growth 0 --max-failures 0 --baseline input",
    "report -o out.html",
    "export --format parquet -o out",
    "export --format perfetto -o out",
    "export --format pprof -o out",
    "export --format folded --allocations -o out",
    "convert --scrub -o out",
    "convert --seq 3.. -o out",
];

/// A scratch directory with an `input` in it.
pub struct Bench(tempfile::TempDir);

impl Bench {
    pub fn with(input: &[u8]) -> Bench {
        let bench = Bench(tempfile::tempdir().unwrap());
        bench.add("input", input);
        bench
    }

    pub fn add(&self, name: &str, bytes: &[u8]) {
        std::fs::write(self.0.path().join(name), bytes).unwrap();
    }

    /// Decodes all of the input and counts its events. `None` if it is refused.
    pub fn read(&self) -> Option<(Reader, u64)> {
        let (reader, mut events) = (Reader::open(self.0.path().join("input")).ok()?, 0);
        reader.for_each_event(.., |_| events += 1).unwrap();
        Some((reader, events))
    }

    pub fn run(self, command: &str) {
        self.run_with(command, &[]);
    }

    /// libFuzzer must see the command's code run in its own process. Otherwise the executable is
    /// started, and the files of a failure are left behind.
    pub fn run_with(self, command: &str, more: &[&str]) {
        let words = command.split(' ').chain(more.iter().copied()).chain(["input"]);
        if cfg!(fuzzing) {
            let home = std::env::current_dir().unwrap();
            std::env::set_current_dir(&self.0).unwrap();
            poolscope::cli::run(["poolscope"].into_iter().chain(words));
            return std::env::set_current_dir(home).unwrap();
        }
        let mut poolscope = Command::new("bash");
        poolscope.args(["-c", r#"ulimit -t 30 -d 2000000 && exec "$@""#, "bash"]);
        poolscope.arg(binary("poolscope")).args(words).current_dir(&self.0);
        let output = poolscope.output().unwrap();
        if !matches!(output.status.code(), Some(0..=3)) {
            let (remarks, place) = (String::from_utf8_lossy(&output.stderr), self.0.keep());
            panic!("`{command}` {more:?} in {}: {}\n{remarks}", place.display(), output.status);
        }
    }
}
