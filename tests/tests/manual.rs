//! Shell completions and man pages, as a shell and `man` see them.

use std::fs;
use std::process::Command;

use poolscope_tests::viewed::{assert_holds, read, run};
use poolscope_tests::{Outcome, skipped};

#[test]
fn bash_completes_commands_options_and_their_values() {
    let directory = tempfile::tempdir().unwrap();
    let script = run(&directory, "completions bash").exits(0).stdout;
    fs::write(directory.path().join("script"), script).unwrap();
    let complete = r#". ./script; COMP_WORDS=(poolscope "$@"); COMP_CWORD=$#
        _poolscope poolscope "${COMP_WORDS[$#]}" "${COMP_WORDS[$#-1]}"; echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [
        ("s", "summary\n"),
        ("top --si", "--since --size\n"),
        ("export --format p", "parquet perfetto pprof\n"),
    ] {
        let mut bash = Command::new("bash");
        bash.current_dir(&directory).args(["-c", complete, "bash"]).args(typed.split(' '));
        assert_eq!(Outcome::of(&mut bash).stdout, offered);
    }
    assert!(run(&directory, "completions zsh").exits(0).stdout.starts_with("#compdef poolscope"));
}

#[test]
fn each_command_has_a_man_page_with_its_options_and_examples() {
    let directory = tempfile::tempdir().unwrap();
    run(&directory, "man -o man1").exits(0);
    assert_holds(&read(&directory, "man1/poolscope.1"), &["poolscope\\-top(1)", "Exit codes"]);
    assert!(!directory.path().join("man1/poolscope-seal.1").exists());
    if Command::new("groff").arg("--version").output().is_err() {
        return skipped("groff is not installed");
    }
    let mut groff = Command::new("groff");
    groff.args(["-man", "-Tascii", "-P-cbou", "-rLL=200n", "man1/poolscope-top.1"]);
    let page = Outcome::of(groff.current_dir(&directory)).exits(0);
    assert_eq!(page.stderr, "");
    assert_holds(&page.stdout, &["--since <MOMENT>", "EXAMPLES", "poolscope top run/ --at end  "]);
}
