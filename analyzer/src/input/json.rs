//! A pull reader for JSON of any size, in constant memory.
//!
//! It is ours because profilers print their JSON by hand, and strict parsers refuse real traces. It
//! lets pass what they get wrong: spare commas, keys without a value, `nan`, raw control characters
//! and bytes that are not UTF-8, Windows paths with single backslashes, and quotation marks that
//! were not escaped.

use std::io::Read;

use super::fault::{Fault, Result};
use super::window::Window;
use crate::limits;

/// How far the end of a string with bare quotation marks is looked for.
const LOOSE_STRING_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JsonType {
    Object,
    Array,
    Scalar,
}

pub struct Json<R> {
    input: Window<R>,
    /// The bytes that will close the containers that we are in.
    closers: Vec<u8>,
    /// A value has just ended, so a comma or a closer must follow.
    needs_comma: bool,
}

/// True if `head` begins as a JSON object or array does, and not as a bracketed title.
pub fn recognises(head: &[u8]) -> bool {
    match head.trim_ascii_start() {
        [b'{', ..] => true,
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b'[' | b']', ..]),
        _ => false,
    }
}

/// The line of a comment or a code fence that stands above what would be JSON.
pub fn wrapper_line(head: &[u8]) -> Option<u64> {
    let lines = (1..).zip(head.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii));
    let mut lines = lines.filter(|(_, line)| !line.is_empty());
    let is_wrapper =
        |line: &[u8]| ["```", "//", "/*", "#"].iter().any(|w| line.starts_with(w.as_bytes()));
    let (number, _) = lines.next().filter(|(_, line)| is_wrapper(line))?;
    recognises(lines.find(|(_, line)| !is_wrapper(line))?.1).then_some(number)
}

impl Json<&[u8]> {
    /// Takes no more memory than `text` does.
    pub fn of_slice(text: &[u8]) -> Json<&[u8]> {
        let input = Window::with_room(text, "JSON", text.len() + 1);
        Json { input, closers: Vec::new(), needs_comma: false }
    }
}

impl<R: Read> Json<R> {
    pub fn new(reader: R) -> Json<R> {
        Json { input: Window::new(reader, "JSON"), closers: Vec::new(), needs_comma: false }
    }

    /// The shape of the value that comes next.
    #[inline]
    pub fn shape(&mut self) -> Result<JsonType> {
        Ok(match self.peek()? {
            b'{' => JsonType::Object,
            b'[' => JsonType::Array,
            _ => JsonType::Scalar,
        })
    }

    /// Steps into the object or array that comes next.
    #[inline]
    pub fn enter(&mut self) -> Result<()> {
        let closer = if self.peek()? == b'{' { b'}' } else { b']' };
        self.input.consume(1);
        self.closers.push(closer);
        self.needs_comma = false;
        if self.closers.len() > limits::NESTING {
            let limit = format!("{} levels", limits::NESTING);
            return Err(Fault::over_limit("the JSON's nesting", limit));
        }
        Ok(())
    }

    /// Moves to the next value of the container, which the caller must then read or skip. `key`
    /// gets its key, or nothing in an array. False, having left the container, at its end.
    #[inline]
    pub fn next_member(&mut self, key: &mut Vec<u8>) -> Result<bool> {
        self.advance(Some(key))
    }

    #[inline]
    fn advance(&mut self, mut key: Option<&mut Vec<u8>>) -> Result<bool> {
        if let Some(key) = &mut key {
            key.clear();
        }
        let mut next = self.peek()?;
        while next == b',' {
            self.input.consume(1);
            self.needs_comma = false;
            next = self.peek()?;
        }
        if Some(&next) == self.closers.last() {
            self.input.consume(1);
            self.closers.pop();
            self.needs_comma = true;
            return Ok(false);
        }
        if self.needs_comma {
            return Err(self.input.corrupt("a comma or a closing bracket should be here"));
        }
        if self.closers.last() == Some(&b'}') {
            if next != b'"' {
                return Err(self.input.corrupt("a key in quotation marks should be here"));
            }
            self.string(key, true)?;
            if self.peek()? != b':' {
                return Err(self.input.corrupt("a colon should be here"));
            }
            self.input.consume(1);
        }
        Ok(true)
    }

    /// Reads a string's text, or a number or a word as it is written. A container is skipped: then
    /// `text` is empty and the result false.
    #[inline]
    pub fn scalar(&mut self, text: &mut Vec<u8>) -> Result<bool> {
        text.clear();
        if self.shape()? == JsonType::Scalar {
            return self.token(Some(text)).map(|()| true);
        }
        self.skip().map(|()| false)
    }

    pub fn skip(&mut self) -> Result<()> {
        let depth = self.closers.len();
        loop {
            match self.shape()? {
                JsonType::Scalar => self.token(None)?,
                _ => self.enter()?,
            }
            loop {
                if self.closers.len() == depth {
                    return Ok(());
                }
                if self.advance(None)? {
                    break;
                }
            }
        }
    }

    /// True if another object or array follows the outermost value.
    pub fn has_next_document(&mut self) -> Result<bool> {
        match self.peek() {
            Err(Fault::Truncated { .. }) => Ok(false),
            next => Ok(matches!(next?, b'{' | b'[')),
        }
    }

    /// Checks that nothing but space follows the outermost value.
    pub fn finish(mut self) -> Result<()> {
        match self.peek() {
            Err(Fault::Truncated { .. }) => Ok(()),
            Err(fault) => Err(fault),
            Ok(_) => Err(self.input.corrupt("more text follows the end of its value")),
        }
    }

    pub fn corrupt(&self, cause: impl Into<String>) -> Fault {
        self.input.corrupt(cause)
    }

    /// The next byte that is not space.
    #[inline]
    fn peek(&mut self) -> Result<u8> {
        loop {
            let available = self.input.available();
            if let Some(at) = available.iter().position(|byte| !byte.is_ascii_whitespace()) {
                let byte = available[at];
                self.input.consume(at);
                return Ok(byte);
            }
            self.input.consume(available.len());
            self.input.need_more()?;
        }
    }

    #[inline]
    fn token(&mut self, text: Option<&mut Vec<u8>>) -> Result<()> {
        self.needs_comma = true;
        match self.peek()? {
            b'"' => return self.string(text, false),
            b',' | b'}' if self.closers.last() == Some(&b'}') => return Ok(()),
            _ => {}
        }
        let is_part =
            |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
        let length = loop {
            match self.input.available().iter().position(|byte| !is_part(byte)) {
                Some(0) => return Err(self.input.corrupt("a value should be here")),
                Some(length) => break length,
                None => self.need_more_of_token()?,
            }
        };
        let word = self.input.take(length)?;
        if let Some(text) = text {
            text.extend_from_slice(word);
        }
        Ok(())
    }

    /// A string that is skipped may have any length.
    #[inline]
    fn string(&mut self, text: Option<&mut Vec<u8>>, is_key: bool) -> Result<()> {
        self.input.consume(1);
        let (mut length, mut has_escapes) = (0, false);
        let end = loop {
            let available = self.input.available();
            let found = memchr::memchr2(b'"', b'\\', &available[length..]).map(|at| length + at);
            match found.and_then(|at| Some((at, available[at], *available.get(at + 1)?))) {
                Some((at, b'\\', _)) => (length, has_escapes) = (at + 2, true),
                Some((at, _, b',' | b']' | b'}' | b'\r' | b'\n')) => break at,
                Some((at, _, b':' | b' ' | b'\t')) if is_key => break at,
                Some((at, ..)) if is_key => length = at + 1,
                Some((at, ..)) => break self.end_of_loose_string(at)?,
                None => {
                    length = found.unwrap_or(available.len());
                    if text.is_none() {
                        self.input.consume(std::mem::take(&mut length));
                    }
                    self.need_more_of_token()?;
                }
            }
        };
        let raw = &self.input.available()[..end];
        match text {
            Some(text) if has_escapes => unescape(raw, text),
            Some(text) => text.extend_from_slice(raw),
            None => {}
        }
        self.input.consume(end + 1);
        Ok(())
    }

    /// Where a value ends whose first quotation mark, at `first`, may be part of its text. Kineto
    /// writes names such as `{"a": "b", "c": 1}` as they are. Marks inside come in pairs, so the end
    /// is the next mark on the line that is left over and that JSON can go on from.
    #[cold]
    fn end_of_loose_string(&mut self, first: usize) -> Result<usize> {
        while self.input.available().len() < first + LOOSE_STRING_BYTES && self.input.fill()? {}
        let rest = &self.input.available()[first..];
        let rest = &rest[..rest.len().min(LOOSE_STRING_BYTES)];
        let can_end = |&at: &usize| {
            matches!(rest[at + 1..].trim_ascii_start(), [] | [b',' | b']' | b'}', ..])
        };
        let lacks_comma = matches!(rest[1..].trim_ascii_start(), [b'"', ..]) && rest[1] != b'"';
        if can_end(&0) || lacks_comma {
            return Ok(first);
        }
        let line = &rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())];
        let marks = || memchr::memchr_iter(b'"', line);
        let end = marks().step_by(2).find(can_end).or_else(|| marks().find(can_end));
        Ok(first + end.unwrap_or(0))
    }

    #[cold]
    fn need_more_of_token(&mut self) -> Result<()> {
        if self.input.available().len() > limits::TEXT_BYTES {
            let what = format!("the value at byte {} of the JSON", self.input.offset());
            return Err(Fault::over_limit(what, format!("{} MiB", limits::TEXT_BYTES >> 20)));
        }
        self.input.need_more()
    }
}

/// A string whose escapes are not JSON's was never escaped, and is taken as it stands.
fn unescape(raw: &[u8], text: &mut Vec<u8>) {
    match serde_json::from_slice::<String>(&[b"\"", raw, b"\""].concat()) {
        Ok(unescaped) => text.extend(unescaped.as_bytes()),
        Err(_) => text.extend(raw),
    }
}
