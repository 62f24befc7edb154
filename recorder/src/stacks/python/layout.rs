//! Where each known CPython keeps what a stack is made of. The figures are `offsetof`s in the
//! headers of 64-bit builds with a GIL.

pub struct Layout {
    /// The pointers to follow from a thread state to its innermost frame.
    pub to_frame: &'static [usize],
    pub frame_previous: usize,
    pub frame_code: usize,
    /// A pointer into the code's instructions. In 3.10 it is an `int` that counts them.
    pub frame_instruction: usize,
    /// A byte that is 3 or more in the frames that only the interpreter uses.
    pub frame_owner: Option<usize>,
    /// The first of the local variables, which begin with the arguments.
    pub frame_locals: usize,
    /// The size of a code object. From 3.11 its instructions follow.
    pub code_bytes: usize,
    pub code_file: usize,
    /// The qualified name, where there is one.
    pub code_name: usize,
    pub code_first_line: usize,
    pub code_lines: usize,
    /// Where the characters of a string begin: if they are ASCII, and if not.
    pub text: [usize; 2],
}

pub const OBJECT_TYPE: usize = 8;
/// The length of a string or of a `bytes`.
pub const OBJECT_LENGTH: usize = 16;
pub const TYPE_OBJECT_BYTES: usize = 32;
pub const TEXT_HASH: usize = 24;
pub const TEXT_STATE: usize = 32;
pub const BYTES_CONTENT: usize = 32;

const V3_10: Layout = Layout {
    to_frame: &[24],
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 96,
    frame_owner: None,
    frame_locals: 352,
    code_bytes: 176,
    code_file: 104,
    code_name: 112,
    code_first_line: 40,
    code_lines: 120,
    text: [48, 72],
};
const V3_11: Layout = Layout {
    to_frame: &[56, 8],
    frame_previous: 48,
    frame_instruction: 56,
    frame_locals: 72,
    code_bytes: 184,
    code_file: 112,
    code_name: 128,
    code_first_line: 72,
    code_lines: 136,
    ..V3_10
};
const V3_12: Layout = Layout {
    to_frame: &[56, 0],
    frame_previous: 8,
    frame_code: 0,
    frame_owner: Some(70),
    code_bytes: 192,
    code_first_line: 68,
    text: [40, 56],
    ..V3_11
};
const V3_13: Layout = Layout { to_frame: &[72], code_bytes: 200, ..V3_12 };
const V3_14: Layout = Layout { frame_owner: Some(74), frame_locals: 80, code_bytes: 208, ..V3_13 };

impl Layout {
    /// `version` is the first word of `sys.version`.
    pub fn of(version: &str) -> Option<&'static Layout> {
        // A prerelease has letters, and may have any layout.
        let mut numbers = version.trim_end_matches('+').split('.').map(str::parse::<u32>);
        match [numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next()?.ok()?] {
            [3, 10, _] => Some(&V3_10),
            // 3.11.0 clears a frame while it is still the thread's innermost.
            [3, 11, (1..)] => Some(&V3_11),
            [3, 12, _] => Some(&V3_12),
            [3, 13, _] => Some(&V3_13),
            [3, 14 | 15, _] => Some(&V3_14),
            _ => None,
        }
    }

    pub fn counts_instructions(&self) -> bool {
        self.code_bytes == V3_10.code_bytes
    }
}
