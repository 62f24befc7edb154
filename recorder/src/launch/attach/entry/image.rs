//! The target's memory and its modules, read from outside. Nothing in them is trusted.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::super::target::Target;
use crate::options::LIBRARY_PREFIX;

pub const PAGE_BYTES: u64 = 4096;

/// One line of `/proc/PID/maps`.
pub struct Area {
    pub range: Range<u64>,
    pub access: String,
    pub path: String,
}

pub struct Image<'a> {
    memory: &'a File,
    pub areas: Vec<Area>,
    modules: Vec<Module>,
}

/// A file that has code mapped.
pub struct Module {
    pub range: Range<u64>,
    /// Its file's name, without the directory.
    pub name: String,
    elf: OnceCell<Option<Elf>>,
}

pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    pub range: Range<u64>,
}

struct Elf {
    bias: u64,
    segments: Vec<Segment>,
}

impl Module {
    pub fn is_recorder(&self) -> bool {
        self.name.trim_start_matches("memfd:").starts_with(LIBRARY_PREFIX)
    }
}

impl<'a> Image<'a> {
    pub fn read(target: &Target, memory: &'a File) -> Image<'a> {
        let (mut areas, mut modules) = (Vec::new(), Vec::<(Module, String, bool)>::new());
        for line in target.read("maps").lines() {
            let fields: Vec<&str> = line.splitn(6, ' ').collect();
            let [range, access, offset, _, _, ..] = fields[..] else { continue };
            let number = |digits| u64::from_str_radix(digits, 16).unwrap_or(0);
            let range =
                range.split_once('-').map_or(0..0, |(start, end)| number(start)..number(end));
            let path =
                fields.get(5).map_or("", |path| path.trim_start().trim_end_matches(" (deleted)"));
            let is_code = access.contains('x');
            match modules.last_mut() {
                // Some linkers map a file's first page more than once.
                Some((module, own, has_code))
                    if own == path && (number(offset) > 0 || module.range.end == range.start) =>
                {
                    (module.range.end, *has_code) = (range.end, *has_code || is_code);
                }
                _ if path.starts_with('/') && number(offset) == 0 => {
                    let name = path.rsplit('/').next().unwrap_or(path).to_owned();
                    let module = Module { range: range.clone(), name, elf: OnceCell::new() };
                    modules.push((module, path.to_owned(), is_code));
                }
                _ => {}
            }
            areas.push(Area { range, access: access.to_owned(), path: path.to_owned() });
        }
        let modules = modules.into_iter().filter(|own| own.2).map(|own| own.0).collect();
        Image { memory, areas, modules }
    }

    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub fn module_at(&self, address: u64) -> Option<&Module> {
        self.modules.iter().find(|module| module.range.contains(&address))
    }

    /// `None` also for more than a MiB, which only a damaged table asks for.
    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(length).ok().filter(|&own| own <= 1 << 20)?];
        self.memory.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    pub fn words(&self, address: u64, count: u64) -> Option<Vec<u64>> {
        let bytes = self.bytes(address, count.checked_mul(8)?)?;
        Some(bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect())
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.words(address, 1)?.pop()
    }

    pub fn half_word(&self, address: u64) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.bytes(address, 4)?.first_chunk()?))
    }

    /// This also writes to pages that the target itself may only read. It gets its own copy of them.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, address)
    }

    pub fn write_words(&self, address: u64, words: &[u64]) -> io::Result<()> {
        self.write(address, &words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
    }

    fn elf<'m>(&self, module: &'m Module) -> Option<&'m Elf> {
        let read = || {
            let header = self.words(module.range.start, 8)?;
            let is_x86_64 = header[0].to_ne_bytes().starts_with(b"\x7fELF\x02")
                && (header[2] >> 16) as u16 == libc::EM_X86_64;
            let count = is_x86_64.then_some(header[7] & 0xffff)?;
            let table = self.words(module.range.start.checked_add(header[4])?, 7 * count)?;
            let table = table.as_chunks::<7>().0;
            let first = table.iter().find(|own| own[0] as u32 == libc::PT_LOAD)?;
            let bias = module.range.start.wrapping_sub(first[2] / PAGE_BYTES * PAGE_BYTES);
            let segment = |&[kind, _, address, _, _, bytes, _]: &[u64; 7]| {
                let start = bias.wrapping_add(address);
                Segment {
                    kind: kind as u32,
                    flags: (kind >> 32) as u32,
                    range: start..start.saturating_add(bytes),
                }
            };
            Some(Elf { bias, segments: table.iter().map(segment).collect() })
        };
        module.elf.get_or_init(read).as_ref()
    }

    /// A module's segments of one kind, such as `PT_LOAD`.
    pub fn segments<'m>(
        &self,
        module: &'m Module,
        kind: u32,
    ) -> impl Iterator<Item = &'m Segment> + use<'m> {
        self.elf(module)
            .into_iter()
            .flat_map(|elf| &elf.segments)
            .filter(move |own| own.kind == kind)
    }

    /// The addresses of a function or a variable that the module exports.
    pub fn symbol(&self, module: &Module, name: &CStr) -> Option<Range<u64>> {
        const TAGS: [u64; 3] = [5, 6, 0x6fff_fef5];
        const STT_GNU_IFUNC: u64 = 10;
        const LONGEST_CHAIN: u64 = 1000;
        let (bias, dynamic) =
            (self.elf(module)?.bias, &self.segments(module, libc::PT_DYNAMIC).next()?.range);
        let entries = self.words(dynamic.start, (dynamic.end - dynamic.start) / 8)?;
        // The loader has added the bias to these entries, unless it could not write them.
        let [names, symbols, table] = TAGS.map(|tag| {
            let entry = entries.as_chunks::<2>().0.iter().find(|entry| entry[0] == tag)?[1];
            [entry, entry.wrapping_add(bias)].into_iter().find(|own| module.range.contains(own))
        });
        let (names, symbols, table) = (names?, symbols?, table?);
        let number = |address: u64, index: u64| self.half_word(address + 4 * index).map(u64::from);
        let (buckets, first, filter) = (number(table, 0)?, number(table, 1)?, number(table, 2)?);
        let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let (hash, starts) =
            (u64::from(name.to_bytes().iter().fold(5381, step)), table + 16 + 8 * filter);
        let start =
            number(starts, hash.checked_rem(buckets)?).filter(|&own| own >= first.max(1))?;
        for index in start..start + LONGEST_CHAIN {
            let [about, value, bytes] = *self.words(symbols + 24 * index, 3)?.first_chunk()?;
            let text = self.bytes(names + u64::from(about as u32), name.count_bytes() as u64 + 1);
            if about >> 48 != 0 && text.as_deref() == Some(name.to_bytes_with_nul()) {
                let address = bias.wrapping_add(value);
                return (about >> 32 & 15 != STT_GNU_IFUNC)
                    .then_some(address..address.saturating_add(bytes));
            }
            if number(starts, buckets + index - first)? & 1 == 1 {
                break;
            }
        }
        None
    }
}
