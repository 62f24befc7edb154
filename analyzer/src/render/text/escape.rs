//! Makes any text safe for one place of output.

use std::borrow::Cow;

/// Control characters, and those that reorder or break a line.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// One line that cannot steer a terminal: control characters become escapes such as `\n`.
pub fn terminal(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut safe = String::new();
    for c in text.chars() {
        if is_unsafe(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe.into()
}

/// Like [`terminal`], but line breaks stay.
pub fn terminal_lines(text: &str) -> String {
    text.split('\n').map(terminal).collect::<Vec<_>>().join("\n")
}

/// JSON that is safe to show: its writer escapes only the control characters of ASCII.
pub fn json(json: String) -> String {
    let needs_escape = |c: char| c > '~' && is_unsafe(c);
    if !json.contains(needs_escape) {
        return json;
    }
    let escape = |c: char| if needs_escape(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(escape).collect()
}

/// One line that a spreadsheet will not run as a formula. Plain numbers keep their sign.
fn inert(text: &str) -> Cow<'_, str> {
    let text = terminal(text);
    let formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    if formula && !text.parse().is_ok_and(f64::is_finite) {
        format!("'{text}").into()
    } else {
        text
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

/// A cell of a TSV file.
pub fn tsv(text: &str) -> Cow<'_, str> {
    let text = inert(text);
    // Readers take a leading quote as the start of a quoted cell, which may swallow rows.
    if text.starts_with('"') { quoted(&text).into() } else { text }
}

/// A cell of a CSV file.
pub fn csv(text: &str) -> Cow<'_, str> {
    let text = inert(text);
    if text.contains([',', '"']) { quoted(&text).into() } else { text }
}

/// Text for a Markdown paragraph or table cell.
pub fn markdown(text: &str) -> String {
    let mut safe = String::new();
    for c in terminal(text).chars() {
        if "\\`*_[]<>|&~#$!".contains(c) {
            safe.push('\\');
        }
        safe.push(c);
    }
    safe
}

/// A command on one line, quoted so that it can be pasted into a shell.
pub fn shell_command(words: &[String]) -> String {
    let quote = |(index, word): (usize, &String)| {
        let plain = |c: char| c.is_alphanumeric() || "_-+./:,@%".contains(c);
        // An `=` in the first word would make it an assignment.
        if !word.is_empty() && word.chars().all(|c| plain(c) || (c == '=' && index > 0)) {
            return word.clone();
        }
        if !word.contains(is_unsafe) {
            return format!("'{}'", word.replace('\'', r"'\''"));
        }
        let escape = |c: char| match c {
            '\n' | '\t' | '\'' | '\\' => c.escape_default().to_string(),
            _ if is_unsafe(c) => c.to_string().bytes().map(|b| format!("\\{b:03o}")).collect(),
            _ => c.to_string(),
        };
        format!("$'{}'", word.chars().map(escape).collect::<String>())
    };
    words.iter().enumerate().map(quote).collect::<Vec<_>>().join(" ")
}

/// `text`, cut to at most `most` characters with an ellipsis. A call site keeps the `(file:line)`
/// at its end, which says more than the end of its function's name.
pub fn shorten(text: &str, most: usize) -> Cow<'_, str> {
    if text.chars().nth(most).is_none() {
        return text.into();
    }
    let is_place = |end: &&str| {
        let has_line = end.strip_suffix(')').and_then(|end| end.rsplit_once(':'));
        has_line.is_some_and(|(_, line)| line.parse::<u32>().is_ok())
            && end.chars().count() <= most * 2 / 3
    };
    let place = text.rfind(" (").map(|at| &text[at..]).filter(is_place).unwrap_or_default();
    let kept = most.saturating_sub(1 + place.chars().count());
    text.chars().take(kept).chain(['…']).chain(place.chars()).collect::<String>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortened_call_site_keeps_its_line() {
        assert_eq!(shorten("remember.<locals>.<listcomp> (a.py:4)", 20), "remember.<… (a.py:4)");
        assert_eq!(shorten("a long name (of no site)", 20), "a long name (of no …");
    }

    #[test]
    fn text_cannot_steer_a_terminal_or_break_a_row() {
        assert_eq!(terminal("a\x1b[2Jb\n\u{202e}"), r"a\u{1b}[2Jb\n\u{202e}");
        assert_eq!(tsv("a\tb"), r"a\tb");
        assert_eq!(tsv("\"a"), "\"\"\"a\"");
        assert_eq!(csv("a,\"b\""), "\"a,\"\"b\"\"\"");
        assert_eq!(markdown("a|<b>"), r"a\|\<b\>");
    }

    #[test]
    fn formulas_are_disarmed_and_numbers_are_not() {
        assert_eq!(["=1+1", " @x", "-2+3", "-2.5"].map(tsv), ["'=1+1", "' @x", "'-2+3", "-2.5"]);
    }

    #[test]
    fn commands_can_be_pasted() {
        let words = ["python", "--lr=0.1", "it's $HOME", "", "a\nb\x1b"].map(String::from);
        assert_eq!(shell_command(&words), r"python --lr=0.1 'it'\''s $HOME' '' $'a\nb\033'");
    }
}
