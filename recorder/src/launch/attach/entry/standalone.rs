//! Makes a copy of the preload library that needs nothing but glibc.
//!
//! Rust links every library against libgcc for its unwinder, and a small container may have none.
//! On x86-64 the recorder has its own unwinder and aborts at a panic, so it never calls that one.

const UNWINDER: &[u8] = b"libgcc_s.so.1\0";
const IN_ITS_PLACE: &[u8] = b"libc.so.6\0";
const SHT_DYNSYM: usize = 11;
const SHT_GNU_VERNEED: usize = 0x6fff_fffe;
const SHT_GNU_VERSYM: usize = 0x6fff_ffff;
const STB_WEAK: u8 = 2;
const VER_FLG_WEAK: u8 = 2;

/// `None` if the library does not need libgcc, or needs more of it than the unwinder.
pub fn of(library: &[u8]) -> Option<Vec<u8>> {
    let number = |at: usize, bytes: usize| {
        Some(
            library
                .get(at..at + bytes)?
                .iter()
                .rfold(0, |value, &byte| value << 8 | usize::from(byte)),
        )
    };
    let first_header = number(40, 8)?;
    let headers = (0..number(60, 2)?).map(|index| first_header + 64 * index);
    let header_of = |kind| headers.clone().find(|&header| number(header + 4, 4) == Some(kind));
    let start_of = |header: usize| number(header + 24, 8);
    let table = header_of(SHT_DYNSYM)?;
    let (symbols, names) =
        (start_of(table)?, start_of(first_header + 64 * number(table + 40, 4)?)?);
    let is_named =
        |at, name| number(at, 4).is_some_and(|offset| library[names + offset..].starts_with(name));
    let chain = |first, next_at: usize| {
        std::iter::successors(first, move |&at| {
            Some(at + number(at + next_at, 4).filter(|&step| step != 0)?)
        })
    };

    // The need for libgcc becomes a second need for libc, whose versions and symbols may be missing.
    let mut copy = library.to_vec();
    let need =
        chain(start_of(header_of(SHT_GNU_VERNEED)?), 12).find(|&at| is_named(at + 4, UNWINDER))?;
    copy[names + number(need + 4, 4)?..][..IN_ITS_PLACE.len()].copy_from_slice(IN_ITS_PLACE);
    let versions = start_of(header_of(SHT_GNU_VERSYM)?)?;
    for wanted in chain(Some(need + number(need + 8, 4)?), 12) {
        copy[wanted + 4] |= VER_FLG_WEAK;
        for index in 0..number(table + 32, 8)? / 24 {
            let (symbol, version) = (symbols + 24 * index, versions + 2 * index);
            if number(version, 2) == number(wanted + 6, 2) {
                is_named(symbol, b"_Unwind_").then_some(())?;
                copy[symbol + 4] = STB_WEAK << 4 | copy[symbol + 4] & 15;
                copy[version..version + 2].copy_from_slice(&1u16.to_le_bytes());
            }
        }
    }
    Some(copy)
}
