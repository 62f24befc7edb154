//! What a module's file says of its place in memory, and `/proc/PID/maps` does not.

use std::collections::HashMap;
use std::fs::File;
use std::mem::offset_of;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Shdr};

use crate::sys;

/// No sound file has a table of headers or of their names that is larger.
const MOST_TABLE_BYTES: u64 = 1 << 20;

/// Its figures count from the module's first page.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ModuleFile {
    /// Where its zeroed variables end. The kernel joins them with any anonymous memory that follows.
    pub bytes: u64,
    /// The whole pages of the tables from which stacks are unwound.
    pub unwind_tables: Range<u64>,
}

/// By path. A file that cannot be read has figures of 0.
#[derive(Default)]
pub struct ModuleFiles(pub(super) HashMap<String, ModuleFile>);

impl ModuleFiles {
    pub fn of(&mut self, path: &str) -> ModuleFile {
        if !self.0.contains_key(path) {
            self.0.insert(path.to_owned(), ModuleFile::read(path).unwrap_or_default());
        }
        self.0[path].clone()
    }
}

impl ModuleFile {
    fn read(path: &str) -> Option<ModuleFile> {
        std::fs::metadata(path).ok().filter(|found| found.is_file())?;
        let file = File::open(path).ok()?;
        let header = read(&file, 0, size_of::<Elf64_Ehdr>() as u64)?;
        header.starts_with(b"\x7fELF\x02").then_some(())?;
        let (loaded, page) = (loaded(&file, &header)?, sys::page_bytes());
        let first = loaded.start / page * page;
        let whole_pages = |own: Range<u64>| {
            let start = own.start.checked_sub(first)?.checked_next_multiple_of(page)?;
            Some(start..(own.end - first) / page * page).filter(|pages| !pages.is_empty())
        };
        Some(ModuleFile {
            bytes: loaded.end.checked_next_multiple_of(page)? - first,
            unwind_tables: unwind_tables(&file, &header).and_then(whole_pages).unwrap_or(0..0),
        })
    }
}

fn read(file: &File, offset: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; (length <= MOST_TABLE_BYTES).then_some(length as usize)?];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

fn field<const BYTES: usize>(record: &[u8], at: usize) -> Option<[u8; BYTES]> {
    record.get(at..)?.first_chunk().copied()
}

/// The addresses that a segment's or a section's header gives by a start and a size.
fn addresses(record: &[u8], start_at: usize, size_at: usize) -> Option<Range<u64>> {
    let start = u64::from_ne_bytes(field(record, start_at)?);
    Some(start..start.checked_add(u64::from_ne_bytes(field(record, size_at)?))?)
}

fn spanning(ranges: impl Iterator<Item = Range<u64>>) -> Option<Range<u64>> {
    ranges.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
}

/// The table of `Record`s whose offset and count stand at these places in the file's header.
fn table<Record>(file: &File, header: &[u8], offset_at: usize, count_at: usize) -> Option<Vec<u8>> {
    let count = u64::from(u16::from_ne_bytes(field(header, count_at)?));
    read(file, u64::from_ne_bytes(field(header, offset_at)?), count * size_of::<Record>() as u64)
}

fn loaded(file: &File, header: &[u8]) -> Option<Range<u64>> {
    let (offset_at, count_at) = (offset_of!(Elf64_Ehdr, e_phoff), offset_of!(Elf64_Ehdr, e_phnum));
    let segments = table::<Elf64_Phdr>(file, header, offset_at, count_at)?;
    let place =
        |own| addresses(own, offset_of!(Elf64_Phdr, p_vaddr), offset_of!(Elf64_Phdr, p_memsz));
    let segments = segments.chunks_exact(size_of::<Elf64_Phdr>());
    spanning(segments.filter(|own| own.starts_with(&libc::PT_LOAD.to_ne_bytes())).filter_map(place))
}

/// `.eh_frame`, and its index if that lies beside it.
fn unwind_tables(file: &File, header: &[u8]) -> Option<Range<u64>> {
    let (offset_at, count_at) = (offset_of!(Elf64_Ehdr, e_shoff), offset_of!(Elf64_Ehdr, e_shnum));
    let sections = table::<Elf64_Shdr>(file, header, offset_at, count_at)?;
    let sections = || sections.chunks_exact(size_of::<Elf64_Shdr>());
    let size_at = offset_of!(Elf64_Shdr, sh_size);
    let index = u16::from_ne_bytes(field(header, offset_of!(Elf64_Ehdr, e_shstrndx))?);
    let names =
        addresses(sections().nth(index.into())?, offset_of!(Elf64_Shdr, sh_offset), size_at)?;
    let names = read(file, names.start, names.end - names.start)?;
    let named = |wanted: &[u8]| {
        let is_it = |own: &&[u8]| {
            let name = field(own, 0).and_then(|at| names.get(u32::from_ne_bytes(at) as usize..));
            name.is_some_and(|name| name.starts_with(wanted))
        };
        addresses(sections().find(is_it)?, offset_of!(Elf64_Shdr, sh_addr), size_at)
    };
    let frames = named(b".eh_frame\0")?;
    let is_beside = |own: &Range<u64>| {
        own.start.max(frames.start).saturating_sub(own.end.min(frames.end)) < sys::page_bytes()
    };
    spanning(named(b".eh_frame_hdr\0").filter(is_beside).into_iter().chain([frames]))
}
