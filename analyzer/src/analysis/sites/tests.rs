//! The choice of a stack's own line, and the weights of sampled stacks.

use std::path::Path;

use poolscope_schema::note::{self, Block, FrameRef, Module, Stack, StackMode};
use poolscope_schema::{Body, Note, StackId, TraceWriter};

use super::*;
use crate::trace::Trace;

/// Stacks written as `function|file|module` frames, innermost first. Frames with a module are
/// native ones, named by embedded symbols.
fn trace_of(stacks: &[&[&str]]) -> Trace {
    let mut writer = TraceWriter::new(Vec::new());
    let mut write = |body| writer.note(&Note::at(0, body)).unwrap();
    let mut ids = 0..;
    for (number, stack) in (0..).zip(stacks) {
        let mut frames = Vec::new();
        for (text, id) in stack.iter().zip(&mut ids) {
            let mut parts = text.split('|').map(str::to_owned);
            let (function, file) = (parts.next().unwrap(), parts.next().unwrap_or_default());
            let line = file.contains(['/', '\\']).then_some(7);
            write(Body::Frame(note::Frame { id, function, file, line }));
            frames.push(parts.next().map_or(FrameRef::Source(id), |path| {
                write(Body::Module(Module { id, path, build_id: vec![] }));
                write(Body::Symbol { module: id, offset: 16, frames: vec![id] });
                FrameRef::Code { module: id, offset: 16 }
            }));
        }
        write(Body::Stack(Stack { id: StackId(number), frames, truncated: false }));
    }
    Trace::from_bytes(Path::new("test.pscope"), writer.finish().unwrap()).unwrap()
}

#[track_caller]
fn assert_site(stack: &[&str], name: &str) {
    assert_eq!(Stacks::all(&trace_of(&[stack])).name(Some(StackId(0))), name);
}

#[test]
fn the_users_python_line_comes_before_packages_and_native_frames() {
    let stack = [
        "torch::unwind::unwind()|??",
        "PyObject_Call|/src/cpython/Objects/call.c",
        "linear|C:\\app\\.venv\\lib\\site-packages\\torch\\nn\\functional.py",
        "forward|/usr/local/lib/python3.10/dist-packages/vllm/qwen2.py",
        "__enter__|/usr/lib/python3.12/contextlib.py",
        "_run_code|<frozen runpy>",
        "step|C:\\app\\train.py",
        "<module>|C:\\app\\train.py",
    ];
    assert_site(&stack, "step (train.py:7)");
    assert_site(&stack[..6], "forward (qwen2.py:7)");
    assert_site(&stack[..3], "linear (functional.py:7)");
}

#[test]
fn a_backward_pass_is_named_by_its_node_and_an_operator_by_its_caller() {
    let backward = [
        "c10::cuda::CUDACachingAllocator::malloc(unsigned long)|CUDACachingAllocator.cpp",
        "at::native::bmm(at::Tensor const&)|??",
        "torch::autograd::generated::BmmBackward0::apply(std::vector<at::Tensor>&&)|??",
        "execute_native_thread_routine|thread48.o",
    ];
    assert_site(&backward, "torch::autograd::generated::BmmBackward0::apply");
    assert_site(&["aten::empty", "aten::addmm", "aten::linear"], "aten::addmm");
}

#[test]
fn the_users_native_line_comes_before_runtimes_and_wrappers() {
    let cpp = [
        "operator new(unsigned long)||/usr/lib/x86_64-linux-gnu/libstdc++.so.6",
        "allocate|/usr/include/c++/12/bits/new_allocator.h|/bin/app",
        "std::vector<int>::push_back(int const&)||/bin/app",
        "Index<int>::add(int) const|/src/index.cc|/bin/app",
        "main|/src/main.cc|/bin/app",
    ];
    assert_site(&cpp, "Index::add (index.cc:7)");
    let c = [
        "xmalloc|/src/util.c|/bin/app",
        "sqlite3_open||/usr/lib/libsqlite3.so.0",
        "load|/src/main.c|/bin/app",
    ];
    assert_site(&c, "load (main.c:7)");
    assert_site(&["poolscope_report|/src/poolscope.h|/bin/app", c[2]], "load (main.c:7)");
    assert_site(&c[..2], "sqlite3_open (libsqlite3.so.0)");
}

#[test]
fn an_allocator_of_the_programs_own_is_passed_over() {
    let stack = [
        "Arena::grow(unsigned long)|/src/arena.cc|/bin/app",
        "Arena::Allocate(unsigned long)|/src/arena.cc|/bin/app",
        "Parser::node()|/src/parser.cc|/bin/app",
        "Model::allocate()|/src/model.cc|/bin/app",
    ];
    assert_site(&stack, "Parser::node (parser.cc:7)");
    assert_site(&stack[..2], "Arena::grow (arena.cc:7)");
    assert_site(&[stack[0], stack[2]], "Arena::grow (arena.cc:7)");
}

#[test]
fn a_lambda_is_named_by_the_function_that_defines_it() {
    for function in [
        "absl::RemoteInvoker<false, void, xla::Job::Run(absl::Span<int const>, bool) &&::$_2&&, >(absl::State*)",
        "xla::Job::Run(std::map<int, int>)::{lambda()#1}::operator()() const",
    ] {
        assert_site(&[&format!("{function}||/bin/app")], "xla::Job::Run::{lambda} (app)");
    }
    assert_site(&["sort_by<main::{lambda(int)#1}>(int*)||/bin/app"], "sort_by (app)");
}

#[test]
fn compiled_code_is_the_site_only_where_it_has_a_name() {
    let [native, launcher] =
        ["deflateInit2_||/usr/lib/libz.so.1", "main|/src/launcher.c|/bin/java"];
    assert_site(&[native, "Interpreter||[compiled]", launcher], "deflateInit2_ (libz.so.1)");
    let compiled = ["java.util.zip.Deflater.init||[compiled]", "shop.Export.zip||[compiled]"];
    assert_site(&[native, compiled[0], compiled[1], launcher], "shop.Export.zip ([compiled])");
}

#[test]
fn a_rust_stack_loses_the_recorders_frames_and_passes_over_crates() {
    let rust = [
        "core::ptr::read|/rustc/59807/library/core/src/ptr/mod.rs|/bin/app",
        "<poolscope_recorder::Recorded<A> as core::alloc::GlobalAlloc>::alloc||/bin/app",
        "alloc::raw_vec::finish_grow||/bin/app",
        "<T as alloc::slice::hack::ConvertVec>::to_vec||/bin/app",
        "serde_json::from_str|/home/u/.cargo/registry/src/x/serde_json-1/src/de.rs|/bin/app",
        "<app::Cache as core::clone::Clone>::clone||/bin/app",
    ];
    assert_site(&rust, "<app::Cache as core::clone::Clone>::clone (app)");
    assert_eq!(Stacks::all(&trace_of(&[&rust])).frames(Some(StackId(0))).len(), 4);
}

#[test]
fn stacks_through_one_line_make_one_site() {
    let trace = trace_of(&[
        &["grow|/app/a.py", "first|/app/a.py"],
        &["grow|/app/a.py", "second|/app/a.py"],
        &["other|/app/a.py"],
    ]);
    let mut weights = Weights::with_mode(StackMode::All);
    for (stack, block_bytes) in [(Some(0), 30), (Some(1), 40), (Some(2), 50), (None, 5)] {
        weights.add_block(&Block { stack: stack.map(StackId), block_bytes, ..Default::default() });
    }
    let stacks = Stacks::all(&trace);
    let sites = |grouping| -> Vec<Site> {
        Group::all(&stacks, &weights, grouping).iter().map(|group| group.site(&stacks)).collect()
    };
    let by_line = sites(Grouping::OwnLine);
    let found: Vec<_> = by_line.iter().map(|s| (s.name.as_str(), s.bytes, s.stacks)).collect();
    assert_eq!(found, [("grow (a.py:7)", 70, 2), ("other (a.py:7)", 50, 1), ("(no stack)", 5, 0)]);
    assert_eq!(by_line[0].frames[1].function.as_deref(), Some("second"));
    assert_eq!(sites(Grouping::Stack).iter().map(|s| s.bytes).collect::<Vec<_>>(), [50, 40, 30, 5]);
}

#[test]
fn sampled_weights_are_unbiased_and_state_their_error() {
    const ROUNDS: usize = 400;
    let interval_bytes = 4096;
    let sizes: Vec<u64> = (0..600).map(|n| [16, 100, 3000, 20_000][n % 4]).collect();
    let truth = sizes.iter().sum::<u64>() as f64;
    let mut seed = 1u64;
    let mut uniform = || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 11) as f64 / (1u64 << 53) as f64
    };
    let (mut bias, mut squares, mut stated, mut blocks) = (0.0, 0.0, 0.0, 0.0);
    for _ in 0..ROUNDS {
        let mut weights = Weights::with_mode(StackMode::Sampled { interval_bytes });
        for &bytes in &sizes {
            let drawn = uniform() < 1.0 - (-(bytes as f64) / interval_bytes as f64).exp();
            let stack = drawn.then_some(StackId(0));
            let block =
                Block { stack, size_bytes: bytes, block_bytes: bytes, ..Default::default() };
            weights.add_block(&block);
        }
        assert_eq!(weights.get(None).bytes(), 0);
        let weight = weights.get(Some(StackId(0)));
        let miss = weight.bytes() as f64 - truth;
        bias += miss / ROUNDS as f64;
        squares += miss * miss / ROUNDS as f64;
        stated += weight.error_bytes().unwrap() as f64 / ROUNDS as f64;
        blocks += weight.blocks() as f64 / ROUNDS as f64;
    }
    assert!(bias.abs() < 0.002 * truth, "off by {bias} of {truth}");
    assert!((blocks / 600.0 - 1.0).abs() < 0.06, "{blocks} blocks");
    assert!((stated / squares.sqrt() - 1.0).abs() < 0.15, "{stated} against {}", squares.sqrt());
}
