//! The parts of a chart: a framed area with axes, a heading and a legend.

use super::{Anchor, Axis, Canvas, Color, Point, Rect, Stroke, TextStyle};

const FRAME: Stroke = Stroke::solid(Color::INK, 1.5);
const GRID: Stroke = Stroke::solid(Color::INK.alpha(0.11), 1.0);
const TICK_LENGTH: f64 = 7.0;

/// An area of a canvas that shows values. Its labels need 170 pixels to its left and 80 below.
#[derive(Debug, Clone)]
pub struct Panel {
    pub area: Rect,
    pub x: Axis,
    pub y: Axis,
    /// The y axis grows downward.
    pub inverted: bool,
}

impl Panel {
    pub fn new(area: Rect, x: Axis, y: Axis) -> Panel {
        Panel { area, x, y, inverted: false }
    }

    pub fn x_pixel(&self, x: f64) -> f64 {
        self.area.left + self.x.share(x) * self.area.width()
    }

    pub fn y_pixel(&self, y: f64) -> f64 {
        let offset = self.y.share(y) * self.area.height();
        if self.inverted { self.area.top + offset } else { self.area.bottom - offset }
    }

    /// The pixel of a value. One outside the axes lands on the edge.
    pub fn at(&self, x: f64, y: f64) -> Point {
        (self.x_pixel(x), self.y_pixel(y))
    }

    /// Draws the grid, which belongs under the data.
    pub fn draw_grid(&self, canvas: &mut Canvas) {
        let Rect { left, top, right, bottom } = self.area;
        for x in self.x.ticks.iter().map(|tick| self.x_pixel(tick.value)) {
            canvas.line([(x, top), (x, bottom)], GRID);
        }
        for y in self.y.ticks.iter().map(|tick| self.y_pixel(tick.value)) {
            canvas.line([(left, y), (right, y)], GRID);
        }
    }

    /// Draws the frame, and the y axis with its ticks and title.
    pub fn draw_y_axis(&self, canvas: &mut Canvas, title: &str) {
        let Rect { left, top, bottom, .. } = self.area;
        canvas.frame(self.area, FRAME);
        for tick in &self.y.ticks {
            let y = self.y_pixel(tick.value);
            canvas.line([(left - TICK_LENGTH, y), (left, y)], FRAME);
            canvas.text((left - 13.0, y), &tick.label, TextStyle::SMALL.anchor(Anchor::End));
        }
        let style = TextStyle::LABEL.anchor(Anchor::Middle).upright();
        let title = style.fit(title, self.area.height());
        canvas.text((left - 136.0, top.midpoint(bottom)), &title, style);
    }

    /// Draws the x axis below the area, with its ticks and title.
    pub fn draw_x_axis(&self, canvas: &mut Canvas, title: &str) {
        let Rect { left, right, bottom, .. } = self.area;
        let mut free_from = f64::MIN;
        for tick in &self.x.ticks {
            let (x, half) = (self.x_pixel(tick.value), TextStyle::SMALL.width(&tick.label) / 2.0);
            canvas.line([(x, bottom), (x, bottom + TICK_LENGTH)], FRAME);
            if x - half >= free_from && x + half <= canvas.width() {
                canvas.text(
                    (x, bottom + 24.0),
                    &tick.label,
                    TextStyle::SMALL.anchor(Anchor::Middle),
                );
                free_from = x + half + 12.0;
            }
        }
        let style = TextStyle::LABEL.anchor(Anchor::Middle);
        canvas.text((left.midpoint(right), bottom + 60.0), title, style);
    }
}

/// What stands for a series in a legend.
#[derive(Debug, Clone, Copy)]
pub enum Swatch {
    Dot(Color),
    Line(Stroke),
    Patch(Color),
    Cross(Color),
}

impl Canvas {
    /// Writes a title and a line below it, from `left`, in the top 100 pixels.
    pub fn heading(&mut self, left: f64, title: &str, subtitle: &str) {
        let room = self.width() - left - 40.0;
        let muted = TextStyle::SMALL.color(Color::MUTED);
        self.text((left, 40.0), &TextStyle::TITLE.fit(title, room), TextStyle::TITLE);
        self.text((left, 79.0), &muted.fit(subtitle, room), muted);
    }

    /// Writes a legend in rows 30 pixels apart, from `at` to the canvas's right margin. Returns
    /// where a further entry would begin.
    pub fn legend<S: AsRef<str>>(&mut self, at: Point, entries: &[(Swatch, S)]) -> Point {
        let (mut x, mut y) = at;
        for (swatch, label) in entries {
            let label = TextStyle::SMALL.fit(label.as_ref(), 900.0);
            let swatch_width = if matches!(swatch, Swatch::Line(_)) { 36.0 } else { 18.0 };
            let width = swatch_width + 9.0 + TextStyle::SMALL.width(&label);
            if x > at.0 && x + width > self.width() - 40.0 {
                (x, y) = (at.0, y + 30.0);
            }
            match *swatch {
                Swatch::Dot(color) => self.circle((x + 9.0, y), 6.0, color),
                Swatch::Line(stroke) => self.line([(x, y), (x + swatch_width, y)], stroke),
                Swatch::Patch(fill) => {
                    self.rect(Rect::between((x, y - 9.0), (x + 18.0, y + 9.0)), fill)
                }
                Swatch::Cross(color) => self.cross((x + 9.0, y), 7.0, color),
            }
            self.text((x + swatch_width + 9.0, y), &label, TextStyle::SMALL);
            x += width + 30.0;
        }
        (x, y)
    }

    /// Draws an ×.
    pub fn cross(&mut self, (x, y): Point, half: f64, color: Color) {
        for rise in [half, -half] {
            self.line([(x - half, y - rise), (x + half, y + rise)], Stroke::solid(color, 3.5));
        }
    }
}
