fn main() -> std::process::ExitCode {
    poolscope::cli::run(std::env::args_os())
}
