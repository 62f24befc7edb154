//! A request that failed in CUDA or in one of its libraries.

use crate::analysis::library_errors::LibraryError;
use crate::diagnose::why::Oom;
use crate::units::size;

/// Less of the pool's cache than this is not worth giving back.
const LEAST_IDLE_BYTES: u64 = 16 << 20;

pub fn explanation(oom: &Oom, LibraryError { library, is_certain }: LibraryError) -> String {
    let (account, parts) = (&oom.account, &oom.account.parts);
    let mut text = format!("{library} takes its memory from the device, not from PyTorch's pool");
    text += match is_certain {
        true => ", and the device had none left for it.",
        false => ", and gives this error when the device has none left.",
    };
    text += &match account.reserved_bytes.filter(|&bytes| bytes > 0) {
        Some(bytes) => {
            let whole = oom.verdict.device_bytes.map(|bytes| format!(" of its {}", size(bytes)));
            let (held, idle) = (size(bytes) + &whole.unwrap_or_default(), size(parts.idle_bytes()));
            format!(" The pool held {held}, with {idle} idle.")
        }
        None => " The pool held nothing, so other processes had filled the device.".to_owned(),
    };
    let outside = parts.outside_pool_bytes.map(size);
    text.extend(outside.map(|bytes| format!(" At the last sample, {bytes} was outside the pool.")));
    if !is_certain {
        text += " A type, a shape or a GPU that the library does not support gives the same error.";
    }
    text
}

pub fn fix(oom: &Oom) -> String {
    let others = "See what else uses the device (nvidia-smi)";
    match oom.account.parts.idle_bytes() {
        bytes @ LEAST_IDLE_BYTES.. => format!(
            "Leave room outside the pool. torch.cuda.empty_cache() gives back up to {}, and \
             torch.cuda.set_per_process_memory_fraction(0.9) keeps the pool from taking it all. \
             {others}.",
            size(bytes)
        ),
        _ if oom.account.allocated_bytes > 0 => format!("{others}, or hold less in the pool."),
        _ => format!("{others}."),
    }
}
