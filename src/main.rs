//! The `amqpscope` executable.

/// mimalloc requests huge pages. The page faults that this avoids take a third of the run time when many messages are
/// in flight.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    amqpscope::cli::main()
}
