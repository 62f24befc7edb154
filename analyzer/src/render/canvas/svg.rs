//! Writes a canvas as SVG. Text stays text, so that it can be searched and edited.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use plotters::prelude::{DrawingBackend, SVGBackend};
use plotters::style::text_anchor::{HPos, Pos, VPos};
use plotters::style::{Color as _, FontDesc, FontStyle, FontTransform};

use super::font::BASELINE;
use super::{Anchor, Canvas, Color, Mark, Point, Raster, TextStyle};

/// Plotters takes whole coordinates, so the picture's own unit is this fraction of a pixel.
const ZOOM: u32 = 8;
const FAMILY: &str = "DejaVu Sans, Verdana, sans-serif";
/// Plotters divides the size of a font by this.
const PLOTTERS_EM: f64 = 1.24;
/// Plotters lowers centred text by half the height of an `x`, which is this many ems.
const PLOTTERS_BASELINE: f64 = 0.273;

type Drawn = Result<(), plotters_backend::DrawingErrorKind<io::Error>>;

pub(super) fn write(canvas: &Canvas, out: &mut dyn Write) -> io::Result<()> {
    let (width, height) = (canvas.width, canvas.height);
    let size = (width * ZOOM, height * ZOOM);
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" width="{width}" height="{height}" viewBox="0 0 {} {}" stroke-linejoin="round">"#,
        size.0, size.1
    )?;
    writeln!(out, r#"<rect width="{}" height="{}" fill="white"/>"#, size.0, size.1)?;
    // Plotters cannot embed a translucent image, so its drawings go between the images.
    for layer in canvas.marks.split_inclusive(|mark| matches!(mark, Mark::Raster(_))) {
        let mut drawing = String::new();
        let mut backend = SVGBackend::with_string(&mut drawing, size);
        layer.iter().try_for_each(|mark| draw(&mut backend, mark)).map_err(io::Error::other)?;
        drop(backend);
        out.write_all(drawing.as_bytes())?;
        if let Some(Mark::Raster(raster)) = layer.last() {
            write_image(raster, out)?;
        }
    }
    writeln!(out, "</svg>")
}

fn fine((x, y): Point) -> (i32, i32) {
    (length(x) as i32, length(y) as i32)
}

fn length(pixels: f64) -> u32 {
    (pixels * f64::from(ZOOM)).round() as u32
}

fn draw(backend: &mut SVGBackend, mark: &Mark) -> Drawn {
    let filled = |color: &Color| color.plotters().filled();
    match mark {
        Mark::Rect(r, color) => backend.draw_rect(
            fine((r.left, r.top)),
            fine((r.right, r.bottom)),
            &filled(color),
            true,
        ),
        Mark::Polygon(points, color) => {
            backend.fill_polygon(points.iter().copied().map(fine), &filled(color))
        }
        Mark::Line(points, color, width) => {
            let style = color.plotters().stroke_width(length(*width));
            backend.draw_path(points.iter().copied().map(fine), &style)
        }
        Mark::Circle(center, radius, color) => {
            backend.draw_circle(fine(*center), length(*radius), &filled(color), true)
        }
        Mark::Text(at, text, style) => write_text(backend, *at, text, style),
        Mark::Raster(_) => Ok(()),
    }
}

fn write_text(backend: &mut SVGBackend, (x, y): Point, text: &str, style: &TextStyle) -> Drawn {
    let weight = if style.bold { FontStyle::Bold } else { FontStyle::Normal };
    let font = FontDesc::new(FAMILY.into(), f64::from(length(style.size)) * PLOTTERS_EM, weight);
    let lower = style.size * (BASELINE - PLOTTERS_BASELINE);
    let (font, at) = match style.upright {
        true => (font.transform(FontTransform::Rotate270), (x + lower, y)),
        false => (font, (x, y + lower)),
    };
    let anchor = match style.anchor {
        Anchor::Start => HPos::Left,
        Anchor::Middle => HPos::Center,
        Anchor::End => HPos::Right,
    };
    let style = font.color(&style.color.plotters()).pos(Pos::new(anchor, VPos::Center));
    backend.draw_text(text, &style, fine(at))
}

fn write_image(raster: &Raster, out: &mut dyn Write) -> io::Result<()> {
    let png = super::png::encode(raster.pixels.as_flattened(), raster.width, png::ColorType::Rgba)?;
    let height = raster.pixels.len() as u32 / raster.width;
    let [x, y, width, height] = [raster.left, raster.top, raster.width, height].map(|n| n * ZOOM);
    writeln!(
        out,
        r#"<image x="{x}" y="{y}" width="{width}" height="{height}" xlink:href="data:image/png;base64,{}"/>"#,
        BASE64_STANDARD.encode(png)
    )
}
