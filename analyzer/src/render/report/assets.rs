//! The page's source files, joined into one document.

const SHELL: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");

/// Each comes after those that it imports. Joined, they share one scope.
const MODULES: &[&str] = &[
    include_str!("page/format.js"),
    include_str!("page/dom.js"),
    include_str!("page/tip.js"),
    include_str!("page/choices.js"),
    include_str!("page/data.js"),
    include_str!("page/table.js"),
    include_str!("page/viewport.js"),
    include_str!("page/plot.js"),
    include_str!("page/detail.js"),
    include_str!("page/landmarks.js"),
    include_str!("page/lines.js"),
    include_str!("page/paired.js"),
    include_str!("page/bands.js"),
    include_str!("page/timeline.js"),
    include_str!("page/flame.js"),
    include_str!("page/holders.js"),
    include_str!("page/churn.js"),
    include_str!("page/map.js"),
    include_str!("page/blocks.js"),
    include_str!("page/moment.js"),
    include_str!("page/resident.js"),
    include_str!("page/plain.js"),
    include_str!("page/sections.js"),
    include_str!("page/bar.js"),
    include_str!("page/follow.js"),
    include_str!("page/main.js"),
];

/// The shell, with each `{{name}}` replaced. Values are not searched for further names.
pub fn fill(values: &[(&str, &str)]) -> String {
    let script: String = MODULES.iter().copied().map(without_imports).collect();
    let (style, script) = (
        format!("<style>\n{STYLE}</style>"),
        format!("<script type=\"module\">\n{script}</script>"),
    );
    let own = [("style", style.as_str()), ("script", script.as_str())];
    let mut parts = SHELL.split("{{");
    let mut page = parts.next().unwrap_or_default().to_owned();
    for (name, rest) in parts.filter_map(|part| part.split_once("}}")) {
        page.extend(values.iter().chain(&own).find(|value| value.0 == name).map(|value| value.1));
        page += rest;
    }
    page
}

fn without_imports(module: &str) -> String {
    let mut in_import = false;
    let kept = module.split_inclusive('\n').filter(|line| {
        let is_import = in_import || line.starts_with("import ");
        in_import = is_import && !line.trim_end().ends_with(';');
        !is_import
    });
    kept.collect()
}
