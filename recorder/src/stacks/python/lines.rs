//! Finds an instruction's line in a code object's `co_linetable`.

/// Python 3.10: pairs of a length in bytes and a change of line, where -128 means no line.
pub fn in_pairs(table: &[u8], first_line: i64, instruction: usize) -> Option<u32> {
    let (mut line, mut end) = (first_line, 0);
    for &[length, change] in table.as_chunks().0 {
        let change = Some(change as i8).filter(|&change| change != i8::MIN);
        line += i64::from(change.unwrap_or(0));
        end += usize::from(length);
        if instruction < end / 2 {
            return change.and(line.try_into().ok());
        }
    }
    None
}

/// From Python 3.11: entries whose first byte alone has the top bit, then a form and a length.
pub fn in_locations(table: &[u8], first_line: i64, instruction: usize) -> Option<u32> {
    const NO_LINE: u8 = 15;
    let (mut line, mut end) = (first_line, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed(&entry[1..]),
            _ => 0,
        };
        end += usize::from(entry[0] & 7) + 1;
        if instruction < end {
            return line.try_into().ok().filter(|_| form != NO_LINE);
        }
    }
    None
}

/// Six bits to a byte, lowest first, with the sign in the lowest bit.
fn signed(bytes: &[u8]) -> i64 {
    let last = bytes.iter().take(6).position(|byte| byte & 0x40 == 0);
    let digits = bytes[..last.map_or(0, |last| last + 1)].iter();
    let value = digits.rfold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}
