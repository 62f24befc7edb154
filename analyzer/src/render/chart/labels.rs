//! Labels that stand beside places on the x axis, in rows, and never overlap.

use super::{LEFT, RIGHT};
use crate::render::canvas::{Anchor, Canvas, Color, Rect, TextStyle};

const ROW_HEIGHT: f64 = 26.0;
const MOST_WIDTH: f64 = 900.0;
const MARGIN: f64 = 9.0;

struct Label {
    row: usize,
    from: f64,
    to: f64,
    text: String,
    style: TextStyle,
}

pub(super) struct Labels {
    most_rows: usize,
    placed: Vec<Label>,
}

impl Labels {
    pub fn new(most_rows: usize) -> Labels {
        Labels { most_rows, placed: Vec::new() }
    }

    /// Writes one label with its middle at the height `y`.
    pub fn draw_one(canvas: &mut Canvas, (x, y): (f64, f64), text: &str, style: TextStyle) {
        let mut labels = Labels::new(1);
        labels.place(x, text, style);
        labels.draw(canvas, y - ROW_HEIGHT / 2.0);
    }

    /// Puts `text` into the highest row with room, to the right of `x` unless the chart ends there.
    /// Returns how far that row is below the first, or `None` if no row has room.
    pub fn place(&mut self, x: f64, text: &str, style: TextStyle) -> Option<f64> {
        let text = style.fit(text, MOST_WIDTH.min((x - LEFT).max(RIGHT - x) - 3.0 * MARGIN));
        let width = style.width(&text) + 2.0 * MARGIN;
        let (from, to) = if x + width < RIGHT { (x, x + width) } else { (x - width, x) };
        let is_free = |&row: &usize| {
            self.placed.iter().all(|other| other.row != row || to < other.from || other.to < from)
        };
        let row = (0..self.most_rows).find(is_free)?;
        self.placed.push(Label { row, from, to, text, style });
        Some(row as f64 * ROW_HEIGHT)
    }

    /// Of the rows in use, and never less than one.
    pub fn height(&self) -> f64 {
        self.placed.iter().map(|label| label.row + 1).max().unwrap_or(1) as f64 * ROW_HEIGHT
    }

    pub fn draw(&self, canvas: &mut Canvas, top: f64) {
        for Label { row, from, to, text, style } in &self.placed {
            let (y, half) = (top + (*row as f64 + 0.5) * ROW_HEIGHT, style.size * 0.65);
            let ground = Rect::between((from + 5.0, y - half), (to - 5.0, y + half));
            canvas.rect(ground, Color::WHITE.alpha(0.85));
            canvas.text((from + MARGIN, y), text, style.anchor(Anchor::Start));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn close_labels_take_lower_rows_until_there_are_none() {
        let mut labels = Labels::new(2);
        let rows = [500.0, 510.0, 520.0, 900.0, RIGHT - 5.0, RIGHT - 9.0]
            .map(|x| labels.place(x, "data loaded", TextStyle::SMALL).map(|y| y / ROW_HEIGHT));
        assert_eq!(rows, [Some(0.0), Some(1.0), None, Some(0.0), Some(0.0), Some(1.0)]);
    }
}
