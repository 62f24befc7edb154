//! Seeded trees of processes, started by every kind of launcher. With one large worker somewhere in
//! it a tree must never pass the gate, and without one it must.
//!
//! `POOLSCOPE_TEST_TREES` is the number of trees of each kind.
#![cfg(target_arch = "x86_64")]

use std::fmt::Write;

use poolscope_tests::launching::*;
use poolscope_tests::recording::Scratch;

struct Tree<'a> {
    scratch: &'a Scratch,
    /// What may stand before a command of two words.
    launchers: &'a [String],
    random: u64,
    /// Each script's lines. The first is the root, and a leaf is `None`.
    scripts: Vec<Vec<(String, Option<usize>)>>,
}

impl Tree<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.random =
            self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize % bound
    }

    fn grow(&mut self, depth: usize) -> usize {
        let index = self.scripts.len();
        self.scripts.push(Vec::new());
        for _ in 0..=self.below(3) {
            let launcher = self.launchers[self.below(self.launchers.len())].clone();
            let child = (self.below(3) < depth).then(|| self.grow(depth - 1));
            self.scripts[index].push((launcher, child));
        }
        index
    }

    /// Writes the scripts, with `worker` at one leaf and small workers at the others.
    fn write(&mut self, worker: &str) -> String {
        let leaves = self.scripts.iter().flatten().filter(|line| line.1.is_none()).count();
        let (chosen, mut leaf, mut all) = (self.below(leaves), 0, String::new());
        for (index, lines) in self.scripts.clone().into_iter().enumerate() {
            let mut text = "set -e\n".to_owned();
            for (launcher, child) in lines {
                leaf += usize::from(child.is_none());
                let command = match child {
                    Some(child) => format!("/bin/sh {child}.sh"),
                    None => if leaf == chosen + 1 { worker } else { "./hog 1" }.to_owned(),
                };
                writeln!(text, "({launcher} {command}){}", ["", " & wait $!"][self.below(2)])
                    .unwrap();
            }
            std::fs::write(self.scratch.path().join(format!("{index}.sh")), &text).unwrap();
            write!(all, "# {index}.sh\n{text}").unwrap();
        }
        all
    }
}

fn launchers() -> Vec<String> {
    let plain = [
        "",
        "exec",
        "env -i",
        "env -u LD_PRELOAD",
        "env -u POOLSCOPE_DIR",
        "ulimit -f 0;",
        "setsid -w",
        LOADER,
    ];
    let mut all: Vec<String> =
        plain.iter().chain(&plain).map(|&launcher| launcher.to_owned()).collect();
    all.extend(WAYS.iter().filter(|&&way| way != "crowded").map(|way| format!("./launcher {way}")));
    for path in ["libjemalloc.so.2", "libmimalloc.so.2"].into_iter().filter_map(library) {
        all.extend([format!("LD_PRELOAD={path}"), format!("LD_PRELOAD={path}:$LD_PRELOAD")]);
    }
    if is_root() {
        all.extend(vec![format!("as=; [ $(id -u) != 0 ] || as='{AS_NOBODY}'; $as"); 4]);
    }
    all
}

/// The ruling on each tree, and its scripts.
fn rulings(
    launchers: &[String],
    plan: impl Fn(usize) -> (&'static str, &'static str),
) -> Vec<(String, String)> {
    let count = std::env::var("POOLSCOPE_TEST_TREES").map_or(20, |text| text.parse().unwrap());
    let scratch = &workshop();
    let rule = |seed: usize| {
        let mut tree =
            Tree { scratch, launchers, random: seed as u64 * 7919 + 1, scripts: Vec::new() };
        tree.grow(2);
        let (options, worker) = plan(seed);
        let scripts = tree.write(worker);
        let stderr = scratch.record_line(options, ". ./0.sh").stderr;
        (
            scratch.ruling("run --max-peak 10MiB"),
            format!("seed {seed} {options}\n{scripts}{stderr}"),
        )
    };
    (0..count).map(rule).collect()
}

#[test]
fn a_tree_with_a_large_worker_never_passes() {
    let plans =
        [("", "./hog 40"), ("--no-follow", "./hog 40"), ("", "./hog 40"), ("", "./hog-static 40")];

    let rulings = rulings(&launchers(), |seed| plans[seed % plans.len()]);
    for (seed, (ruling, scripts)) in rulings.iter().enumerate() {
        assert!(
            ruling == "failed" || (seed % 2 == 1 && ruling == "unknown"),
            "{ruling}: {scripts}"
        );
    }
    let failed = rulings.iter().filter(|own| own.0 == "failed").count();
    println!("{failed} failed and {} were unknown", rulings.len() - failed);
}

#[test]
fn a_tree_without_one_always_passes() {
    for (ruling, scripts) in rulings(&launchers(), |_| ("", "./hog 1")) {
        assert_eq!(ruling, "passed", "{scripts}");
    }
}
