//! Turns the symbols of Rust and C++ into the names that people wrote.

pub(super) fn demangle(symbol: &str) -> String {
    // Shared libraries append a version, as in `memcpy@@GLIBC_2.14`.
    let symbol = symbol.split('@').next().filter(|name| !name.is_empty()).unwrap_or(symbol);
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return format!("{rust:#}");
    }
    // Without the prefix, a C function such as `f` would pass for the name of a type.
    let cpp = symbol.strip_prefix("_Z").and_then(|encoding| {
        let options = cpp_demangle::DemangleOptions::new().no_return_type();
        let parsed = cpp_demangle::Symbol::new(symbol).ok();
        let whole = parsed.and_then(|parsed| parsed.demangle_with_options(&options).ok());
        whole.or_else(|| leading_name(encoding))
    });
    cpp.unwrap_or_else(|| symbol.to_owned())
}

/// The name up to its first template argument, for the expressions that `cpp_demangle` rejects.
fn leading_name(encoding: &str) -> Option<String> {
    let nested = encoding.strip_prefix('N');
    let mut rest = nested.map_or(encoding, |rest| rest.trim_start_matches(['K', 'V', 'R', 'O']));
    let mut parts = Vec::new();
    if let Some(after) = rest.strip_prefix("St") {
        (parts, rest) = (vec!["std"], after);
    }
    while let Some(digits @ 1..) = rest.find(|c: char| !c.is_ascii_digit()) {
        let (part, after) = rest[digits..].split_at_checked(rest[..digits].parse().ok()?)?;
        parts.push(part);
        rest = if nested.is_some() { after } else { "" };
    }
    (!parts.is_empty()).then(|| parts.join("::") + "<…>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_of_each_language_become_names() {
        for (symbol, name) in [
            ("f", "f"),
            ("fopen@@GLIBC_2.2.5", "fopen"),
            ("_ZN4shop4takeEi", "shop::take(int)"),
            ("_ZN3app4load17h0123456789abcdefE", "app::load"),
            ("_RNvCs1234_3app4load", "app::load"),
            (
                "_ZSt11make_sharedIN4shop5OrderEJEESt10shared_ptrINSt9enable_ifIXntsr",
                "std::make_shared<…>",
            ),
            ("_ZNK4shop5Cache3putIXsr", "shop::Cache::put<…>"),
            ("_Z99x", "_Z99x"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }
}
