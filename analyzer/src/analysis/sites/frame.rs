//! One frame of a stack, as reports show it.

use std::fmt;

use poolscope_schema::note;
use serde::Serialize;

/// Its `Display` is `function (file:line)`, with the file's directories left out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The executable or library of a native frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// The address in `module`, where the function has no name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
}

impl Frame {
    pub(super) fn from_note(frame: &note::Frame) -> Frame {
        // PyTorch writes `??` and line 0 for what it does not know.
        let known = |text: &String| Some(text.clone()).filter(|t| !t.is_empty() && t != "??");
        Frame {
            function: known(&frame.function),
            file: known(&frame.file),
            line: frame.line.filter(|&line| line != 0),
            ..Default::default()
        }
    }

    /// The function's name, or failing that its module and address.
    pub fn function_label(&self) -> String {
        let module = self.module.as_deref().map_or("?", base_name);
        match (&self.function, self.offset) {
            (Some(function), _) => function.clone(),
            (None, Some(offset)) => format!("{module}+{offset:#x}"),
            (None, None) => module.to_owned(),
        }
    }

    /// The file's last `components` and the line, or failing that the module.
    pub fn place(&self, components: usize) -> Option<String> {
        let Some(file) = &self.file else {
            let module = self.module.as_deref().filter(|_| self.function.is_some());
            return module.map(|module| base_name(module).to_owned());
        };
        let cut = file.rmatch_indices(['/', '\\']).nth(components.saturating_sub(1));
        let file = &file[cut.map_or(0, |(at, _)| at + 1)..];
        Some(self.line.map_or_else(|| file.to_owned(), |line| format!("{file}:{line}")))
    }

    /// The function without the arguments and template parameters of C++ and Rust.
    pub fn short_function(&self) -> String {
        let label = self.function_label();
        match closure_owner(&label) {
            Some(owner) => shortened(owner) + "::{lambda}",
            None => shortened(&label),
        }
    }
}

/// The function that defines the C++ lambda which `label` is or runs. Without debug information, a
/// lambda is known only by the template that it was inlined into, such as `std::function`'s.
fn closure_owner(label: &str) -> Option<&str> {
    let end = ["::$_", "::{lambda"].iter().filter_map(|mark| label.find(mark)).min()?;
    let mut depth = 0;
    let begins_argument = |c: char| {
        depth += i32::from(matches!(c, '>' | ')')) - i32::from(matches!(c, '<' | '('));
        depth < 0 || depth == 0 && c == ','
    };
    let start = label[..end].rfind(begins_argument).map_or(0, |at| at + 1);
    let runs_it = ["nvoke", "::operator()", "callback_fn"].iter().any(|word| label.contains(word));
    (start == 0 || runs_it).then(|| label[start..end].trim_matches([' ', '&']))
}

fn shortened(label: &str) -> String {
    if !label.contains("::") && !label.ends_with(')') || label.contains("operator") {
        return label.to_owned();
    }
    let (mut short, mut depth, mut previous) = (String::new(), 0usize, ' ');
    for c in label.chars() {
        // A bracket that follows no name, as in `<T as Trait>::f`, is part of the name.
        let follows_name = previous.is_alphanumeric() || matches!(previous, '_' | '>' | ']');
        match c {
            '<' | '(' if depth > 0 || follows_name => depth += 1,
            '>' if previous == '-' => {}
            '>' | ')' if depth > 0 => depth -= 1,
            _ if depth == 0 => short.push(c),
            _ => {}
        }
        previous = c;
    }
    without_return_type(short.trim_end_matches(" const")).to_owned()
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.short_function())?;
        self.place(1).map_or(Ok(()), |place| write!(f, " ({place})"))
    }
}

/// Other tools leave the return type in front of a C++ template's name.
pub(super) fn without_return_type(function: &str) -> &str {
    let head = &function[..function.find(['(', '<', '{']).unwrap_or(function.len())];
    match head.rfind(' ') {
        Some(space) if head[space..].contains("::") && !head.contains("operator") => {
            &function[space + 1..]
        }
        _ => function,
    }
}

/// The last component of a Unix or Windows path.
pub(super) fn base_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}
