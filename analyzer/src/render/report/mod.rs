//! The report as one HTML file.
//!
//! The page's source is in `page/`. Its data are JSON: an [`Index`] of the traces, and a document
//! for each view, compressed on its own so that the page unpacks only the one that it shows.

mod assets;
mod findings;
mod heap;
mod index;
mod roles;
mod section;
mod series;

use std::io::Write;

use base64::Engine;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

pub use findings::Finding;
pub use index::{Index, Run, Standing};
pub use section::{Cells, Section};

use super::text::{Format, shell_command};
use crate::diagnose::report::View;

/// The most that the index, and all views together, take of a file.
const INDEX_BYTES: usize = 400 << 10;
pub const VIEWS_BYTES: usize = 4_300 << 10;

/// The sections that need no script of their own, in their order on the page.
const SECTIONS: &[fn(&View) -> Option<Section>] = &[roles::section, series::section, heap::section];

/// A view, with the words that go with it.
#[derive(Serialize)]
pub struct Document {
    findings: Vec<Finding>,
    sections: Vec<Section>,
    command: String,
    why_text: Option<String>,
    /// As TSV.
    trend_figures: Option<String>,
    #[serde(flatten)]
    view: View,
}

impl Document {
    pub fn new(mut view: View) -> Document {
        Document {
            findings: findings::of(&view),
            sections: SECTIONS.iter().filter_map(|section| section(&view)).collect(),
            command: shell_command(&view.summary.command),
            why_text: view.why.take().as_ref().map(super::why::text),
            trend_figures: view
                .trend
                .as_ref()
                .map(|trend| super::trend::findings(trend).render(Format::Tsv)),
            view,
        }
    }

    /// Sheds detail until the document takes at most `most_bytes`. `None` if it never does.
    pub fn pack(&mut self, most_bytes: usize) -> Option<String> {
        loop {
            let packed = pack(self);
            if packed.len() <= most_bytes {
                return Some(packed);
            } else if !self.view.shed() {
                self.keep_findings_alone();
                return Some(pack(self)).filter(|packed| packed.len() <= most_bytes);
            }
        }
    }

    fn keep_findings_alone(&mut self) {
        let omissions = vec!["To keep the file small, it holds only the findings.".to_owned()];
        self.view = View { omissions, pool: self.view.pool.take(), ..View::default() };
        (self.sections, self.command, self.why_text, self.trend_figures) = Default::default();
    }

    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }
}

/// A packed [`Document`], and the run and pool that it shows.
pub struct Packed {
    pub run: usize,
    pub pool: usize,
    pub text: String,
}

/// The whole page. `findings` are for readers that run no script. With no `views`, the page asks
/// the server that sent it.
pub fn page(mut index: Index, views: &[Packed], findings: &[Finding]) -> String {
    let mut packed = pack(&index);
    while packed.len() > INDEX_BYTES && index.halve() {
        packed = pack(&index);
    }
    let block =
        |id: &str, text: &str| format!("<script type=\"text/plain\" id=\"{id}\">{text}</script>\n");
    let mut data = block("data-index", &packed);
    data.extend(views.iter().map(|v| block(&format!("data-{}-{}", v.run, v.pool), &v.text)));
    let all = index.overview.iter().chain(&index.unseen).chain(&index.growth);
    let all = all.chain(findings).chain(&index.outliers);
    let sentences = all.map(|Finding { topic, text, line, .. }| {
        let line = line.as_ref().map(|line| format!("<pre class=\"line\">{}</pre>", escape(line)));
        format!("<dt>{topic}</dt><dd>{}{}</dd>\n", escape(text), line.unwrap_or_default())
    });
    assets::fill(&[
        ("connect", if index.is_served { "'self'" } else { "'none'" }),
        ("title", &escape(&index.title)),
        ("findings", &sentences.collect::<String>()),
        ("data", &data),
    ])
}

/// JSON, compressed and in base 64: no name from a trace can end the element that holds it.
fn pack(value: &impl Serialize) -> String {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    // Plain values always serialize, and memory takes any write.
    let json = serde_json::to_vec(value).unwrap_or_default();
    let bytes = gzip.write_all(&json).and_then(|()| gzip.finish()).unwrap_or_default();
    base64::engine::general_purpose::STANDARD.encode(bytes)
}

fn escape(text: &str) -> String {
    super::text::terminal(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
