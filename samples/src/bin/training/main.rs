//! A training-like loop over a caching pool: `training [STEPS] [CAPACITY_MIB]`.
//!
//! Batches differ in length, as sentences do, so the pool fragments. With a capacity of 700 MiB it
//! runs out of memory. Record it with `poolscope record`, or by setting `POOLSCOPE_DIR`.

mod cache;

use std::process::ExitCode;

use cache::{Cache, OutOfMemory, Tensor};
use poolscope_recorder::{mark, phase, step};

const LAYERS: usize = 6;
const WIDTH: u64 = 768;
const VOCABULARY: u64 = 8000;
const FLOAT_BYTES: u64 = 4;

fn parameter_bytes() -> impl Iterator<Item = u64> {
    let layer = [3 * WIDTH * WIDTH, 4 * WIDTH * WIDTH, 4 * WIDTH * WIDTH];
    std::iter::once(VOCABULARY * WIDTH)
        .chain(layer.repeat(LAYERS))
        .map(|floats| floats * FLOAT_BYTES)
}

fn like_parameters(cache: &mut Cache) -> Result<Vec<Tensor>, OutOfMemory> {
    parameter_bytes().map(|bytes| cache.allocate(bytes)).collect()
}

/// Returns the activations that the backward pass needs, the last being the logits.
fn forward(cache: &mut Cache, tokens: u64) -> Result<Vec<Tensor>, OutOfMemory> {
    let mut saved = Vec::new();
    for _ in 0..LAYERS {
        let scores = cache.allocate(tokens * tokens / 2)?;
        saved.push(cache.allocate(tokens * WIDTH * FLOAT_BYTES)?);
        cache.free(scores);
        saved.push(cache.allocate(tokens * 4 * WIDTH * FLOAT_BYTES)?);
    }
    saved.push(cache.allocate(tokens * VOCABULARY * FLOAT_BYTES)?);
    Ok(saved)
}

/// Returns the parameters' gradients.
fn backward(
    cache: &mut Cache,
    tokens: u64,
    mut saved: Vec<Tensor>,
) -> Result<Vec<Tensor>, OutOfMemory> {
    let mut gradients = Vec::new();
    for bytes in parameter_bytes() {
        let flowing = cache.allocate(tokens * WIDTH * FLOAT_BYTES)?;
        gradients.push(cache.allocate(bytes)?);
        saved.pop().into_iter().chain([flowing]).for_each(|tensor| cache.free(tensor));
    }
    Ok(gradients)
}

/// Runs `work` as a phase. A failure is reported before the phase ends, so that the trace names it.
fn in_phase<T>(
    name: &str,
    work: impl FnOnce() -> Result<T, OutOfMemory>,
) -> Result<T, OutOfMemory> {
    let _phase = phase(name);
    work().inspect_err(|failure| {
        poolscope_recorder::error("OutOfMemory", &format!("{} bytes", failure.request_bytes))
    })
}

fn train(cache: &mut Cache, steps: u64) -> Result<(), OutOfMemory> {
    let mut kept = in_phase("setup", || like_parameters(cache))?;
    for number in 0..steps {
        let _step = step(number);
        let tokens = 1500 + (number * 1237 + 600) % 2600;
        let saved = in_phase("forward", || forward(cache, tokens))?;
        let gradients = in_phase("backward", || backward(cache, tokens, saved))?;
        in_phase("optimizer", || {
            if number == 0 {
                kept.extend(like_parameters(cache)?);
            }
            gradients.into_iter().for_each(|gradient| cache.free(gradient));
            Ok(())
        })?;
    }
    mark("trained");
    kept.into_iter().for_each(|tensor| cache.free(tensor));
    cache.release_idle_segments();
    Ok(())
}

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let Ok(numbers) = numbers else {
        eprintln!("usage: training [STEPS] [CAPACITY_MIB]");
        return ExitCode::from(2);
    };
    let (steps, capacity_mib) = (*numbers.first().unwrap_or(&4), *numbers.get(1).unwrap_or(&4096));
    match train(&mut Cache::new("gpu:0", capacity_mib.saturating_mul(1 << 20)), steps) {
        Ok(()) => {
            println!("trained for {steps} steps");
            ExitCode::SUCCESS
        }
        Err(OutOfMemory { request_bytes }) => {
            eprintln!("out of memory: tried to allocate {request_bytes} bytes");
            ExitCode::FAILURE
        }
    }
}
