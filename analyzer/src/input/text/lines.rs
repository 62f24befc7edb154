//! Lines of bounded length, whatever ends them.

use std::io::{self, Read};

use crate::input::fault::{Fault, Result};
use crate::input::window::Window;
use crate::limits;

const ESCAPE: u8 = 0x1b;

/// As a reader, this gives the text with `\n` after every line, and at most one line at a time.
pub struct Lines<R> {
    input: Window<R>,
    line: Vec<u8>,
    /// How much of `line` has been read.
    given: usize,
    number: u64,
    was_ended: bool,
    is_exhausted: bool,
    /// A quoted cell can join lines into one row, and the limit is for them together.
    row_bytes: usize,
    row_begins: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(reader: R) -> Lines<R> {
        let input = Window::new(reader, "text");
        let line = Vec::new();
        Lines {
            input,
            line,
            given: 0,
            number: 0,
            was_ended: true,
            is_exhausted: false,
            row_bytes: 0,
            row_begins: 0,
        }
    }

    /// The number of the latest line, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// False if the text ended within the latest line.
    pub fn was_ended(&self) -> bool {
        self.was_ended
    }

    /// True once a line was asked for after the last.
    pub fn is_exhausted(&self) -> bool {
        self.is_exhausted
    }

    /// The next line that is not empty, without its end and without codes for a terminal.
    pub fn next_line(&mut self) -> Result<Option<&str>> {
        self.end_row();
        while self.advance()? {
            if self.line.contains(&ESCAPE) {
                strip_terminal_codes(&mut self.line);
            }
            if !self.line.is_empty() {
                // Only a preview can end within a character.
                return Ok(self.line.utf8_chunks().next().map(|chunk| chunk.valid()));
            }
        }
        Ok(None)
    }

    /// Starts the count toward the limit again. Returns the line on which the row began.
    pub fn end_row(&mut self) -> u64 {
        self.row_bytes = 0;
        self.row_begins
    }

    fn advance(&mut self) -> Result<bool> {
        self.line.clear();
        self.given = 0;
        if self.input.available().is_empty() && !self.input.fill()? {
            self.is_exhausted = true;
            return Ok(false);
        }
        self.number += 1;
        if self.row_bytes == 0 {
            self.row_begins = self.number;
        }
        loop {
            let available = self.input.available();
            let end = memchr::memchr2(b'\n', b'\r', available);
            let part = &available[..end.unwrap_or(available.len())];
            self.line.extend(part);
            self.row_bytes += part.len();
            self.input.consume(part.len());
            if self.row_bytes > limits::TEXT_BYTES {
                return Err(Fault::Line {
                    line: self.row_begins,
                    cause: format!("it is over the limit of {} MiB", limits::TEXT_BYTES >> 20),
                    help: "look for a quotation mark that is never closed".to_owned(),
                });
            }
            self.was_ended = end.is_some();
            if self.was_ended {
                break;
            }
            if !self.input.fill()? {
                return Ok(true);
            }
        }
        self.row_bytes += usize::from(self.row_bytes > 0);
        if self.input.array()? == *b"\r"
            && (!self.input.available().is_empty() || self.input.fill()?)
            && self.input.available()[0] == b'\n'
        {
            self.input.consume(1);
        }
        Ok(true)
    }
}

/// Takes out colours and moves of the cursor, which `docker stats` writes even to a file.
fn strip_terminal_codes(line: &mut Vec<u8>) {
    let mut is_inside = false;
    line.retain(|&byte| {
        let was_inside = is_inside;
        is_inside = byte == ESCAPE || is_inside && !byte.is_ascii_alphabetic();
        !was_inside && !is_inside
    });
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.given == self.line.len() {
            if !self.advance().map_err(io::Error::other)? {
                return Ok(0);
            }
            self.line.push(b'\n');
        }
        let count = (&self.line[self.given..]).read(buffer)?;
        self.given += count;
        Ok(count)
    }
}
