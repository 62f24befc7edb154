fn main() -> std::process::ExitCode {
    poolscope::replay::heap::play_if_asked();
    poolscope::cli::run(std::env::args_os())
}
