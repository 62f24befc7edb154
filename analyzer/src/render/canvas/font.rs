//! Text in pictures: the embedded font, and its measures.

use std::sync::LazyLock;

use ab_glyph::{Font, FontRef, Glyph, ScaleFont};

use super::Color;
use crate::render::text;

static FONTS: LazyLock<[FontRef<'static>; 2]> = LazyLock::new(|| {
    let regular: &[u8] = include_bytes!("../../../assets/DejaVuSans.ttf");
    let bold: &[u8] = include_bytes!("../../../assets/DejaVuSans-Bold.ttf");
    [regular, bold].map(|bytes| FontRef::try_from_slice(bytes).expect("the embedded font is valid"))
});

/// How far the baseline lies below the middle of digits and capitals, in ems.
pub(super) const BASELINE: f64 = 0.36;

/// Which part of a text stands at its position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Anchor {
    Start,
    Middle,
    End,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TextStyle {
    /// Pixels per em.
    pub size: f64,
    pub color: Color,
    pub bold: bool,
    pub anchor: Anchor,
    /// The text reads upward.
    pub upright: bool,
}

impl TextStyle {
    /// These three suit a picture 1,920 pixels wide.
    pub const TITLE: TextStyle = TextStyle::new(32.0).bold();
    pub const LABEL: TextStyle = TextStyle::new(22.0);
    pub const SMALL: TextStyle = TextStyle::new(19.0);

    pub const fn new(size: f64) -> TextStyle {
        TextStyle { size, color: Color::INK, bold: false, anchor: Anchor::Start, upright: false }
    }

    #[must_use]
    pub const fn bold(self) -> TextStyle {
        TextStyle { bold: true, ..self }
    }

    #[must_use]
    pub const fn color(self, color: Color) -> TextStyle {
        TextStyle { color, ..self }
    }

    #[must_use]
    pub const fn anchor(self, anchor: Anchor) -> TextStyle {
        TextStyle { anchor, ..self }
    }

    #[must_use]
    pub const fn upright(self) -> TextStyle {
        TextStyle { upright: true, ..self }
    }

    /// The width of `text` in pixels.
    pub fn width(&self, text: &str) -> f64 {
        self.layout(&text::terminal(text), 1.0).1
    }

    /// `text`, cut with an ellipsis to fit `width`. Empty if nothing fits.
    pub fn fit(&self, text: &str, width: f64) -> String {
        // No character that takes room is narrower than a fifth of an em.
        let most = (width / self.size * 5.0) as usize;
        let text = text::terminal(&text::shorten(text, most + 1)).into_owned();
        let (glyphs, whole) = self.layout(&text, 1.0);
        if whole <= width {
            return text;
        }
        let room = width - self.width("…");
        let starts = glyphs.iter().take_while(|glyph| f64::from(glyph.position.x) <= room).count();
        // A call site keeps its end, whose characters may be wider than those that they replace.
        let mut shorter = (2..=starts).rev().map(|most| text::shorten(&text, most).into_owned());
        shorter.find(|own| self.width(own) <= width).unwrap_or_default()
    }

    pub(super) fn font(&self) -> &'static FontRef<'static> {
        &FONTS[usize::from(self.bold)]
    }

    /// The glyphs along a baseline from the origin, and their width, enlarged by `zoom`.
    pub(super) fn layout(&self, text: &str, zoom: f64) -> (Vec<Glyph>, f64) {
        let font = self.font();
        let ems = font.height_unscaled() / font.units_per_em().unwrap_or(2048.0);
        let font = font.as_scaled((self.size * zoom) as f32 * ems);
        let (mut glyphs, mut x) = (Vec::<Glyph>::new(), 0.0);
        for c in text.chars() {
            let mut glyph = font.scaled_glyph(c);
            x += glyphs.last().map_or(0.0, |last| font.kern(last.id, glyph.id));
            glyph.position.x = x;
            x += font.h_advance(glyph.id);
            glyphs.push(glyph);
        }
        (glyphs, x.into())
    }
}
