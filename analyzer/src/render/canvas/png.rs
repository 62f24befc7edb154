//! Draws a canvas at twice its size, and averages that down into a PNG.

use std::io::{self, Write};

use ab_glyph::Font;
use plotters::prelude::{BitMapBackend, DrawingBackend};
use plotters::style::Color as _;
use rayon::prelude::*;

use super::font::BASELINE;
use super::{Anchor, Canvas, Color, Mark, Point, Raster, Rect, TextStyle};

const ZOOM: usize = 2;

type Drawn<'a> = Result<
    (),
    plotters_backend::DrawingErrorKind<<BitMapBackend<'a> as DrawingBackend>::ErrorType>,
>;

pub(super) fn write(canvas: &Canvas, out: &mut dyn Write) -> io::Result<()> {
    let (width, height) = (canvas.width as usize, canvas.height as usize);
    let fine_row = width * ZOOM * 3;
    let mut fine = vec![u8::MAX; fine_row * height * ZOOM];
    let size = ((width * ZOOM) as u32, (height * ZOOM) as u32);
    let mut backend = BitMapBackend::with_buffer(&mut fine, size);
    for mark in &canvas.marks {
        draw(&mut backend, mark).map_err(io::Error::other)?;
    }
    drop(backend);

    let mut pixels = vec![0; width * height * 3];
    pixels.par_chunks_mut(width * 3).zip(fine.par_chunks(fine_row * ZOOM)).for_each(
        |(row, fine)| {
            let (upper, lower) = fine.split_at(fine_row);
            let squares = upper.as_chunks::<6>().0.iter().zip(lower.as_chunks::<6>().0);
            for (pixel, (a, b)) in row.as_chunks_mut::<3>().0.iter_mut().zip(squares) {
                for c in 0..3 {
                    let sum = a[c] as u16 + a[c + 3] as u16 + b[c] as u16 + b[c + 3] as u16;
                    pixel[c] = ((sum + 2) / 4) as u8;
                }
            }
        },
    );
    out.write_all(&encode(&pixels, canvas.width, png::ColorType::Rgb)?)
}

pub(super) fn encode(pixels: &[u8], width: u32, colors: png::ColorType) -> io::Result<Vec<u8>> {
    let row_bytes = width as usize * colors.samples();
    let height = pixels.len() / row_bytes;
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width, height as u32);
    encoder.set_color(colors);
    encoder.set_deflate_compression(png::DeflateCompression::Level(1));
    encoder.set_filter(png::Filter::Up);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels[..row_bytes * height])?;
    writer.finish()?;
    Ok(bytes)
}

fn fine((x, y): Point) -> (i32, i32) {
    ((x * ZOOM as f64).round() as i32, (y * ZOOM as f64).round() as i32)
}

fn draw<'a>(backend: &mut BitMapBackend<'a>, mark: &Mark) -> Drawn<'a> {
    match mark {
        Mark::Rect(rect, color) => fill(backend, *rect, *color),
        Mark::Polygon(points, color) => polygon(backend, points, *color),
        Mark::Line(points, color, width) => points
            .windows(2)
            .try_for_each(|ends| segment(backend, ends[0], ends[1], *color, *width)),
        Mark::Circle(center, radius, color) => disc(backend, *center, *radius, *color),
        Mark::Text(at, text, style) => write_text(backend, *at, text, style),
        Mark::Raster(raster) => blit(backend, raster),
    }
}

fn fill<'a>(backend: &mut BitMapBackend<'a>, rect: Rect, color: Color) -> Drawn<'a> {
    let (from, to) = (fine((rect.left, rect.top)), fine((rect.right, rect.bottom)));
    if from.0 >= to.0 || from.1 >= to.1 {
        return Ok(());
    }
    backend.draw_rect(from, to, &color.plotters(), true)
}

/// Fills each row of pixels once. Plotters' own polygons paint some twice, which shows in a
/// translucent colour.
fn polygon<'a>(backend: &mut BitMapBackend<'a>, points: &[Point], color: Color) -> Drawn<'a> {
    let zoom = ZOOM as f64;
    let mut crossings = Vec::new();
    for (&a, &b) in points.iter().zip(points.iter().cycle().skip(1)) {
        for row in fine(a).1.min(fine(b).1)..fine(a).1.max(fine(b).1) {
            let share = ((f64::from(row) + 0.5) / zoom - a.1) / (b.1 - a.1);
            crossings.push((row, ((a.0 + (b.0 - a.0) * share) * zoom).round() as i32));
        }
    }
    crossings.sort_unstable();
    for [(row, from), (_, to)] in crossings.as_chunks().0 {
        if from < to {
            backend.draw_rect((*from, *row), (*to, row + 1), &color.plotters(), true)?;
        }
    }
    Ok(())
}

/// Segments are drawn one by one, since mitred joints make spikes of a curve's sharp turns.
fn segment<'a>(
    backend: &mut BitMapBackend<'a>,
    a: Point,
    b: Point,
    color: Color,
    width: f64,
) -> Drawn<'a> {
    let (dx, dy) = (b.0 - a.0, b.1 - a.1);
    let scale = width / 2.0 / dx.hypot(dy).max(f64::MIN_POSITIVE);
    let (across, along) = ((-dy * scale, dx * scale), (dx * scale, dy * scale));
    // Translucent segments do not reach past their ends, where they would overlap.
    let reach = if color.alpha < 1.0 { 0.0 } else { 1.0 };
    let corner = |end: Point, ahead: f64, side: f64| {
        (end.0 + along.0 * ahead + across.0 * side, end.1 + along.1 * ahead + across.1 * side)
    };
    let corners = [
        corner(a, -reach, 1.0),
        corner(b, reach, 1.0),
        corner(b, reach, -1.0),
        corner(a, -reach, -1.0),
    ];
    if dx == 0.0 || dy == 0.0 {
        fill(backend, Rect::between(corners[0], corners[2]), color)
    } else {
        polygon(backend, &corners, color)
    }
}

fn disc<'a>(
    backend: &mut BitMapBackend<'a>,
    center: Point,
    radius: f64,
    color: Color,
) -> Drawn<'a> {
    let step = 1.0 / ZOOM as f64;
    for row in fine((0.0, center.1 - radius)).1..fine((0.0, center.1 + radius)).1 {
        let top = f64::from(row) * step;
        let half = (radius.powi(2) - (top + step / 2.0 - center.1).powi(2)).max(0.0).sqrt();
        fill(backend, Rect::between((center.0 - half, top), (center.0 + half, top + step)), color)?;
    }
    Ok(())
}

/// Plotters' own text leaves out each glyph's side bearing, which spaces letters unevenly.
fn write_text<'a>(
    backend: &mut BitMapBackend<'a>,
    at: Point,
    text: &str,
    style: &TextStyle,
) -> Drawn<'a> {
    let (glyphs, width) = style.layout(text, ZOOM as f64);
    let start = match style.anchor {
        Anchor::Start => 0,
        Anchor::Middle => -(width / 2.0) as i32,
        Anchor::End => -width as i32,
    };
    let baseline = (style.size * BASELINE).round() as i32 * ZOOM as i32;
    let origin = fine((at.0.round(), at.1.round()));
    let mut drawn = Ok(());
    for outline in glyphs.into_iter().filter_map(|glyph| style.font().outline_glyph(glyph)) {
        let corner = outline.px_bounds().min;
        outline.draw(|x, y, coverage| {
            let (x, y) =
                (start + corner.x as i32 + x as i32, baseline + corner.y as i32 + y as i32);
            let (x, y) = if style.upright { (y, -x) } else { (x, y) };
            if coverage > 0.0 && drawn.is_ok() {
                let color = style.color.alpha(style.color.alpha * f64::from(coverage.min(1.0)));
                let color = color.plotters().to_backend_color();
                drawn = backend.draw_pixel((origin.0 + x, origin.1 + y), color);
            }
        });
    }
    drawn
}

fn blit<'a>(backend: &mut BitMapBackend<'a>, raster: &Raster) -> Drawn<'a> {
    for (row, y) in raster.pixels.chunks_exact(raster.width as usize).zip(raster.top..) {
        let mut x = f64::from(raster.left);
        for run in row.chunk_by(|a, b| a == b) {
            let ([r, g, b, alpha], end) = (run[0], x + run.len() as f64);
            if alpha > 0 {
                let color = Color { rgb: [r, g, b], alpha: f64::from(alpha) / 255.0 };
                fill(backend, Rect::between((x, y.into()), (end, f64::from(y) + 1.0)), color)?;
            }
            x = end;
        }
    }
    Ok(())
}
