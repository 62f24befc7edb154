//! A picture that can be written as PNG or SVG, with no fonts installed.
//!
//! A [`Canvas`] is a list of marks in pixels, with y growing downward. Plotters draws them on a
//! finer grid, which gives the PNG smooth edges and the SVG fractions of a pixel. [`Panel`] adds
//! axes.

mod axis;
mod font;
mod panel;
mod png;
mod svg;

use std::io::{self, Write};
use std::path::Path;

pub use axis::{Axis, Tick};
pub use font::{Anchor, TextStyle};
pub use panel::{Panel, Swatch};

use super::text;
use crate::{Error, Result};

pub type Point = (f64, f64);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Color {
    rgb: [u8; 3],
    alpha: f64,
}

impl Color {
    pub const WHITE: Color = Color::hex(0xffffff);
    pub const INK: Color = Color::hex(0x222222);
    pub const MUTED: Color = Color::hex(0x666666);
    pub const GRID: Color = Color::hex(0xe3e3e3);
    pub const BLUE: Color = Color::hex(0x1f77b4);
    pub const ORANGE: Color = Color::hex(0xff7f0e);
    pub const GREEN: Color = Color::hex(0x2ca02c);
    pub const RED: Color = Color::hex(0xd62728);
    pub const PURPLE: Color = Color::hex(0x9467bd);
    pub const BROWN: Color = Color::hex(0x8c564b);
    pub const PINK: Color = Color::hex(0xe377c2);
    pub const OLIVE: Color = Color::hex(0xbcbd22);
    pub const CYAN: Color = Color::hex(0x17becf);

    pub const fn hex(rgb: u32) -> Color {
        Color { rgb: [(rgb >> 16) as u8, (rgb >> 8) as u8, rgb as u8], alpha: 1.0 }
    }

    /// This colour, with an opacity from 0 to 1.
    #[must_use]
    pub const fn alpha(self, alpha: f64) -> Color {
        Color { alpha, ..self }
    }

    /// The opaque colour that lies `share` of the way from this one to `other`.
    #[must_use]
    pub fn mix(self, other: Color, share: f64) -> Color {
        let mix =
            |a: u8, b: u8| (f64::from(a) * (1.0 - share) + f64::from(b) * share).round() as u8;
        Color { rgb: std::array::from_fn(|i| mix(self.rgb[i], other.rgb[i])), alpha: 1.0 }
    }

    pub fn rgba(self) -> [u8; 4] {
        [self.rgb[0], self.rgb[1], self.rgb[2], (self.alpha * 255.0).round() as u8]
    }

    fn plotters(self) -> plotters::style::RGBAColor {
        plotters::style::RGBAColor(self.rgb[0], self.rgb[1], self.rgb[2], self.alpha)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rect {
    pub left: f64,
    pub top: f64,
    pub right: f64,
    pub bottom: f64,
}

impl Rect {
    /// The rectangle between two opposite corners.
    pub fn between(a: Point, b: Point) -> Rect {
        Rect { left: a.0.min(b.0), top: a.1.min(b.1), right: a.0.max(b.0), bottom: a.1.max(b.1) }
    }

    pub fn width(&self) -> f64 {
        self.right - self.left
    }

    pub fn height(&self) -> f64 {
        self.bottom - self.top
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stroke {
    pub color: Color,
    pub width: f64,
    /// The lengths of a dash and of the space after it.
    pub dash: Option<(f64, f64)>,
}

impl Stroke {
    pub const fn solid(color: Color, width: f64) -> Stroke {
        Stroke { color, width, dash: None }
    }

    pub const fn dashed(color: Color, width: f64) -> Stroke {
        Stroke { color, width, dash: Some((5.0 + 3.0 * width, 5.0 + 1.6 * width)) }
    }

    pub const fn dotted(color: Color, width: f64) -> Stroke {
        Stroke { color, width, dash: Some((1.0 + width, 3.0 + width)) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ImageFormat {
    Png,
    Svg,
}

impl ImageFormat {
    /// The format that a path's extension names. A path without one, such as `-`, gets PNG.
    pub fn of(path: &Path) -> Result<ImageFormat> {
        match path.extension().map(|name| name.to_string_lossy().to_lowercase()).as_deref() {
            Some("png") | None => Ok(ImageFormat::Png),
            Some("svg") => Ok(ImageFormat::Svg),
            Some(_) => Err(Error::usage(
                format!("cannot draw {}: pictures are PNG or SVG", path.display()),
                "end the name in .png or .svg",
            )),
        }
    }
}

/// Coloured pixels with their opacity, row by row.
#[derive(Debug, Clone)]
pub struct Raster {
    pub left: u32,
    pub top: u32,
    pub width: u32,
    pub pixels: Vec<[u8; 4]>,
}

#[derive(Debug, Clone)]
enum Mark {
    Rect(Rect, Color),
    Polygon(Vec<Point>, Color),
    Line(Vec<Point>, Color, f64),
    Circle(Point, f64, Color),
    Text(Point, String, TextStyle),
    Raster(Raster),
}

/// A white picture. Later marks cover earlier ones.
#[derive(Debug, Clone)]
pub struct Canvas {
    width: u32,
    height: u32,
    marks: Vec<Mark>,
}

impl Canvas {
    pub fn new(width: u32, height: u32) -> Canvas {
        Canvas { width: width.max(1), height: height.max(1), marks: Vec::new() }
    }

    pub fn width(&self) -> f64 {
        self.width.into()
    }

    pub fn height(&self) -> f64 {
        self.height.into()
    }

    /// Far-off points would overflow the drawing's integers, or take long to draw.
    fn clamp(&self, (x, y): Point) -> Point {
        let clamp =
            |value: f64, most: f64| if value.is_nan() { 0.0 } else { value.clamp(0.0, most) };
        (clamp(x, self.width()), clamp(y, self.height()))
    }

    pub fn rect(&mut self, rect: Rect, fill: Color) {
        let corners = (self.clamp((rect.left, rect.top)), self.clamp((rect.right, rect.bottom)));
        self.marks.push(Mark::Rect(Rect::between(corners.0, corners.1), fill));
    }

    pub fn frame(&mut self, Rect { left, top, right, bottom }: Rect, stroke: Stroke) {
        let corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)];
        self.line(corners, stroke);
    }

    pub fn polygon(&mut self, points: impl IntoIterator<Item = Point>, fill: Color) {
        let points = self.corners(points);
        if points.len() > 2 {
            self.marks.push(Mark::Polygon(points, fill));
        }
    }

    pub fn line(&mut self, points: impl IntoIterator<Item = Point>, stroke: Stroke) {
        let points = self.corners(points);
        let parts = match stroke.dash {
            Some((dash, space)) => dashes(&points, dash.max(1.0), space.max(1.0)),
            None => vec![points],
        };
        let parts = parts.into_iter().filter(|part| part.len() > 1);
        self.marks.extend(parts.map(|part| Mark::Line(part, stroke.color, stroke.width)));
    }

    pub fn circle(&mut self, center: Point, radius: f64, fill: Color) {
        self.marks.push(Mark::Circle(self.clamp(center), radius, fill));
    }

    /// Writes one line of text, whose middle is at the height of `at`.
    pub fn text(&mut self, at: Point, text: &str, style: TextStyle) {
        self.marks.push(Mark::Text(self.clamp(at), text::terminal(text).into(), style));
    }

    pub fn raster(&mut self, raster: Raster) {
        if raster.width > 0 && raster.pixels.len() >= raster.width as usize {
            self.marks.push(Mark::Raster(raster));
        }
    }

    pub fn write(&self, format: ImageFormat, out: &mut dyn Write) -> io::Result<()> {
        match format {
            ImageFormat::Png => png::write(self, out),
            ImageFormat::Svg => svg::write(self, out),
        }
    }

    /// The points, without those that only continue a level or an upright stretch.
    fn corners(&self, points: impl IntoIterator<Item = Point>) -> Vec<Point> {
        let mut corners: Vec<Point> = Vec::new();
        for point in points.into_iter().map(|point| self.clamp(point)) {
            if let [.., a, b] = corners[..] {
                let level = a.1 == b.1 && b.1 == point.1 && (b.0 - a.0) * (point.0 - b.0) >= 0.0;
                let upright = a.0 == b.0 && b.0 == point.0 && (b.1 - a.1) * (point.1 - b.1) >= 0.0;
                if level || upright {
                    corners.pop();
                }
            }
            if corners.last() != Some(&point) {
                corners.push(point);
            }
        }
        corners
    }
}

fn dashes(points: &[Point], dash: f64, space: f64) -> Vec<Vec<Point>> {
    let mut parts = vec![points.first().copied().into_iter().collect::<Vec<_>>()];
    let (mut drawing, mut left) = (true, dash);
    for pair in points.windows(2) {
        let (dx, dy) = (pair[1].0 - pair[0].0, pair[1].1 - pair[0].1);
        let (length, mut done) = (dx.hypot(dy), 0.0);
        while length - done > left {
            done += left;
            let point = (pair[0].0 + dx * done / length, pair[0].1 + dy * done / length);
            match parts.last_mut() {
                Some(part) if drawing => part.push(point),
                _ => parts.push(vec![point]),
            }
            (drawing, left) = (!drawing, if drawing { space } else { dash });
        }
        left -= length - done;
        if let Some(part) = parts.last_mut().filter(|_| drawing) {
            part.push(pair[1]);
        }
    }
    parts
}
