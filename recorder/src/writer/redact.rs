//! Takes secrets out of a command line before it reaches the disk.
//!
//! A value is secret if its option or variable is named like one, if it is the password in a URL, or
//! if it looks like a well-known kind of key. Arguments are searched word by word, because a shell
//! script or a header is one argument.

const REDACTED: &str = "[redacted]";

/// A name is secret if its last word is one of these: `--hf-token`, but not `--token-limit`.
const SECRET_WORDS: [&str; 16] = [
    "token",
    "secret",
    "password",
    "passwd",
    "pass",
    "pwd",
    "passphrase",
    "credential",
    "credentials",
    "apikey",
    "auth",
    "authorization",
    "cookie",
    "pat",
    "requirepass",
    "masterauth",
];
/// `key` is secret alone, or after one of these: `--api-key`, but not `--sort-key`.
const KEY_WORDS: [&str; 14] = [
    "api",
    "access",
    "secret",
    "private",
    "auth",
    "license",
    "encryption",
    "signing",
    "master",
    "account",
    "client",
    "app",
    "wandb",
    "openai",
];
/// Words that make `token` a unit of text, and `pass` a step: `--pad-token`, `--forward-pass`.
const HARMLESS_WORDS: [&str; 20] = [
    "pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop", "start", "end", "max", "min", "num",
    "per", "no", "next", "forward", "backward", "single", "two",
];
const KEY_PREFIXES: [&str; 9] =
    ["hf_", "sk-", "ghp_", "gho_", "ghs_", "github_pat_", "glpat-", "xoxb-", "AKIA"];

fn is_secret_name(name: &str) -> bool {
    let mut spaced = String::new();
    for (before, letter) in std::iter::once(' ').chain(name.chars()).zip(name.chars()) {
        if before.is_lowercase() && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
    }
    let mut words = spaced.split_whitespace().rev();
    match (words.next(), words.next()) {
        (Some("key"), before) => before.is_none_or(|word| KEY_WORDS.contains(&word)),
        (Some("token" | "pass"), Some(before)) if HARMLESS_WORDS.contains(&before) => false,
        (Some(last), _) => SECRET_WORDS.contains(&last) || last.ends_with("password"),
        (None, _) => false,
    }
}

fn looks_like_key(word: &str) -> bool {
    let word = word.trim_matches(['"', '\'']);
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let has_long_run = word.split(['_', '-']).any(|run| run.len() >= 20);
    is_plain && has_long_run && KEY_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
}

fn without_url_password(word: &str) -> Option<String> {
    let (scheme, rest) = word.split_once("://")?;
    let (user_info, _) = rest.split(['/', '?']).next()?.rsplit_once('@')?;
    let after = &rest[user_info.len()..];
    match user_info.split_once(':') {
        Some((user, _)) => Some(format!("{scheme}://{user}:{REDACTED}{after}")),
        None => looks_like_key(user_info).then(|| format!("{scheme}://{REDACTED}{after}")),
    }
}

/// Where a secret that began in an earlier word stands.
#[derive(Clone, Copy, PartialEq)]
enum Secret {
    None,
    Next,
    /// Inside a quoted secret, until this character.
    Until(char),
}

/// Redacts one word of an argument.
fn word(text: &str, secret: &mut Secret) -> String {
    let hide = |value: &str, secret: &mut Secret| {
        let quote = value.chars().next().filter(|c| "\"'".contains(*c));
        *secret =
            quote.filter(|&quote| !value[1..].contains(quote)).map_or(Secret::None, Secret::Until);
    };
    match std::mem::replace(secret, Secret::None) {
        Secret::Until(quote) => {
            *secret = if text.contains(quote) { Secret::None } else { Secret::Until(quote) };
            return String::new();
        }
        Secret::Next
            if ["bearer", "basic", "token"]
                .iter()
                .any(|scheme| text.eq_ignore_ascii_case(scheme)) =>
        {
            *secret = Secret::Next;
            return text.to_owned();
        }
        Secret::Next if !text.starts_with("--") => {
            hide(text, secret);
            return REDACTED.to_owned();
        }
        _ => {}
    }
    let text = without_url_password(text).unwrap_or_else(|| text.to_owned());
    let mut name_start = 0;
    for (at, separator) in text.match_indices(['=', ':', '?', '&', ',', '{']) {
        let value = &text[at + 1..];
        let assigns = separator == "=" || separator == ":";
        if assigns
            && !value.starts_with(REDACTED)
            && (is_secret_name(&text[name_start..at]) || looks_like_key(value))
        {
            if value.is_empty() {
                *secret = if separator == ":" { Secret::Next } else { Secret::None };
                return text;
            }
            hide(value, secret);
            return format!("{}{REDACTED}", &text[..=at]);
        }
        name_start = at + 1;
    }
    if name_start == 0 && text.starts_with('-') && is_secret_name(&text) {
        *secret = Secret::Next;
    }
    if looks_like_key(&text) { REDACTED.to_owned() } else { text }
}

pub fn command(arguments: Vec<String>) -> Vec<String> {
    let mut secret = Secret::None;
    let redact = |argument: String| {
        let named = argument.split_once('=').filter(|(name, value)| {
            name.starts_with('-')
                && !name.contains(char::is_whitespace)
                && !value.is_empty()
                && is_secret_name(name)
        });
        // An option's own argument is secret to its end, spaces and all.
        let is_value = std::mem::replace(&mut secret, Secret::None) == Secret::Next
            && !argument.starts_with("--");
        match named {
            _ if is_value => REDACTED.to_owned(),
            Some((name, _)) => format!("{name}={REDACTED}"),
            None => {
                let pieces = argument.split_inclusive(char::is_whitespace).map(|piece| match piece
                    .trim_end()
                {
                    "" => piece.to_owned(),
                    text => word(text, &mut secret) + &piece[text.len()..],
                });
                pieces.collect()
            }
        }
    };
    arguments.into_iter().map(redact).collect()
}

#[cfg(test)]
mod tests {
    fn redacted(line: &str) -> String {
        super::command(line.split('|').map(str::to_owned).collect())
            .join("|")
            .replace(super::REDACTED, "#")
    }

    #[test]
    fn secrets_are_removed_in_every_form() {
        for (line, expected) in [
            ("train|--hf-token|abc|--lr|3", "train|--hf-token|#|--lr|3"),
            ("--hf_token=abc def|--apiKey|x y", "--hf_token=#|--apiKey|#"),
            (
                "env|AWS_SECRET_ACCESS_KEY=abc|PGPASSWORD=x|run",
                "env|AWS_SECRET_ACCESS_KEY=#|PGPASSWORD=#|run",
            ),
            (
                "sh|-c|HF_TOKEN=abc run --password 'a b' --fast",
                "sh|-c|HF_TOKEN=# run --password #  --fast",
            ),
            ("curl|-H|Authorization: Bearer abc", "curl|-H|Authorization: Bearer #"),
            ("--db=postgres://app:p@ss@db.example/x", "--db=postgres://app:#@db.example/x"),
            (
                "https://example.org/a?x=1&access_token=abc",
                "https://example.org/a?x=1&access_token=#",
            ),
            ("login|hf_abcdefghijklmnopqrstuvwxyz", "login|#"),
            (r#"--config|{"api_key": "abc", "n": 1}"#, r#"--config|{"api_key": # "n": 1}"#),
            ("logger.wandb.api_key=abc", "logger.wandb.api_key=#"),
        ] {
            assert_eq!(redacted(line), expected);
        }
    }

    #[test]
    fn ordinary_options_are_kept() {
        for line in [
            "--tokenizer|gpt2|--max-tokens|512|--max_new_tokens=9|--pad-token|<pad>",
            "--sort-key|name|--token-limit|3|--password-file|/etc/pw|--author|x",
            "--use-auth|--verbose|hf_model_name|git@example.org:a/b|http://example.org:80/a@b",
            "python3|-c|for token in tokens:\n  print(token)",
        ] {
            assert_eq!(redacted(line), line);
        }
    }
}
