//! With `embed-preload`, builds this same crate again as the preload library.
//!
//! Stable cargo cannot depend on another package's shared library, and `cargo install` copies only
//! executables. So the library is built by a second cargo, and travels inside the executable.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name: &str| env::var(name).unwrap_or_default();
    if variable("CARGO_FEATURE_EMBED_PRELOAD").is_empty()
        || variable("CARGO_CFG_TARGET_OS") != "linux"
    {
        return;
    }
    let package = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    for source in ["src", "python/_poolscope_agent", "Cargo.toml", "../schema/src"]
        .map(|path| package.join(path))
    {
        if source.exists() {
            println!("cargo::rerun-if-changed={}", source.display());
        }
    }

    let (target, out) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    // Builds that follow one another, as in CI, can share the second cargo's work.
    let shared = env::var_os("POOLSCOPE_PRELOAD_TARGET_DIR");
    let directory = shared.map_or_else(|| out.join("preload"), PathBuf::from);
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--quiet", "--release", "--locked", "--lib", "--crate-type=cdylib"])
        .args(["--no-default-features", "--features=preload", "--target", &target])
        .current_dir(&package)
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env("CARGO_PROFILE_RELEASE_LTO", "fat")
        .env("CARGO_PROFILE_RELEASE_PANIC", "abort")
        .env("CARGO_PROFILE_RELEASE_STRIP", "debuginfo")
        // The outer build's linter, sanitizers and coverage have no place in other people's processes.
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_FEATURE_EMBED_PRELOAD")
        .env_remove("CARGO_INCREMENTAL")
        .status()
        .expect("cargo can be run");
    assert!(status.success(), "the preload library failed to build");
    let (built, library) =
        (directory.join(target).join("release/libpoolscope_recorder.so"), out.join("preload.so"));
    std::fs::copy(built, &library).expect("the preload library can be copied");
    println!("cargo::rustc-env=POOLSCOPE_PRELOAD_PATH={}", library.display());
}
