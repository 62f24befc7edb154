//! What glibc's heap holds before the recording, worked out from outside while the target runs on.
//!
//! Each chunk of a heap begins with its size, and with whether the chunk before it is in use. So the
//! heaps are walked. Where a walk loses its way in a heap that is changing, or runs out of time, the
//! rest is taken to be as full as what was seen. Blocks in threads' caches count as in use.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::super::target::Target;
use super::glibc::Glibc;
use super::image::{Image, PAGE_BYTES};

const MOST_TIME: Duration = Duration::from_secs(1);
/// Threads' heaps are aligned to this. Each starts with its arena, the heap before it, and its size.
const HEAP_ALIGNMENT: u64 = 64 << 20;
/// The size of `struct malloc_state`, which follows the header in an arena's first heap.
const ARENA_BYTES: u64 = 2200;
const LEAST_CHUNK_BYTES: u64 = 32;

pub fn allocated_bytes(target: &Target, image: &Image, glibc: &Glibc) -> Option<u64> {
    let stat = target.read("stat");
    let first_break: u64 = stat.rsplit(')').next()?.split_whitespace().nth(44)?.parse().ok()?;
    let main_end =
        image.areas.iter().rfind(|area| area.path == "[heap]").map(|area| area.range.end);
    let writable = image.areas.iter().filter(|area| area.path.is_empty() && area.access == "rw-p");
    let others = writable.filter_map(|area| chunks_of_thread_heap(image, &area.range));
    let heaps: Vec<Range<u64>> =
        main_end.map(|end| first_break..end).into_iter().chain(others).collect();
    let all_bytes: u64 = heaps.iter().map(|heap| heap.end.saturating_sub(heap.start)).sum();
    let time_for = |heap: &Range<u64>| {
        MOST_TIME.mul_f64(heap.end.saturating_sub(heap.start) as f64 / all_bytes.max(1) as f64)
    };
    let walked: u64 = heaps.iter().map(|heap| used_bytes(image, heap, time_for(heap))).sum();
    Some(walked.saturating_add(mapped_bytes(image, glibc, first_break).unwrap_or(0)))
}

fn chunks_of_thread_heap(image: &Image, area: &Range<u64>) -> Option<Range<u64>> {
    let start = Some(area.start).filter(|start| start.is_multiple_of(HEAP_ALIGNMENT))?;
    let [arena, earlier, bytes] = *image.words(start, 3)?.first_chunk()?;
    let header_bytes = arena % HEAP_ALIGNMENT;
    let is_first = arena - header_bytes == start;
    let is_heap = (32..=64).contains(&header_bytes)
        && is_first == (earlier == 0)
        && bytes <= area.end - start;
    let first_chunk = (header_bytes + if is_first { ARENA_BYTES } else { 0 }).next_multiple_of(16);
    is_heap.then_some(start + first_chunk..start + bytes)
}

fn used_bytes(image: &Image, heap: &Range<u64>, time: Duration) -> u64 {
    const WINDOW_WORDS: u64 = 8 << 10;
    let (start, mut window, mut window_start) = (Instant::now(), Vec::new(), heap.start);
    let (mut chunk, mut last_bytes, mut used) = (heap.start, 0, 0);
    while chunk + 16 <= heap.end {
        if (chunk - window_start) / 8 + 1 >= window.len() as u64 {
            if !window.is_empty() && start.elapsed() > time {
                break;
            }
            // Behind a large chunk only one page is read, so that no page is brought in by the reading.
            let most = if last_bytes > PAGE_BYTES { 2 } else { WINDOW_WORDS };
            let Some(words) = image.words(chunk, ((heap.end - chunk) / 8).min(most)) else { break };
            (window, window_start) = (words, chunk);
        }
        let header = window[(chunk - window_start) as usize / 8 + 1];
        used += (header & 1) * last_bytes;
        last_bytes = header & !15;
        // The last chunk is the free rest of the heap.
        if last_bytes == heap.end - chunk {
            return used;
        }
        if last_bytes < LEAST_CHUNK_BYTES || last_bytes > heap.end - chunk {
            break;
        }
        chunk += last_bytes;
    }
    let (seen, all) = (chunk - heap.start, heap.end.saturating_sub(heap.start));
    if seen == 0 { 0 } else { (used as f64 / seen as f64 * all as f64) as u64 }
}

/// The blocks that have a mapping each. glibc keeps their total and its highest value just before
/// the address at which its main heap begins.
fn mapped_bytes(image: &Image, glibc: &Glibc, first_break: u64) -> Option<u64> {
    let libc = image.module_at(glibc.libraries.last()?.start)?;
    let data = &image
        .segments(libc, libc::PT_LOAD)
        .filter(|own| own.flags & libc::PF_W != 0)
        .last()?
        .range;
    let words = image.words(data.start / 8 * 8, (data.end - data.start) / 8)?;
    let is_there = |own: &&[u64]| {
        own[2] == first_break
            && own[0] <= own[1]
            && own[..2].iter().all(|bytes| bytes.is_multiple_of(PAGE_BYTES))
    };
    Some(words.windows(3).find(is_there)?[0])
}
