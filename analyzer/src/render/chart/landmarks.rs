//! What is pointed out along the x axis: phases, steps, marks, gaps, and where detail begins.

use super::area;
use super::labels::Labels;
use crate::analysis::chart::{Band, Landmarks};
use crate::render::canvas::{Anchor, Canvas, Color, Panel, Rect, Stroke, Swatch, TextStyle};
use crate::units;

const LANE_HEIGHT: f64 = 26.0;
const IN_LANE: TextStyle = TextStyle::new(16.0).anchor(Anchor::Middle);
/// The phases of a training step, which never share a colour.
const TRAINING_TINTS: [(&str, u32); 4] =
    [("setup", 0xdcc3b4), ("forward", 0xfdd49e), ("backward", 0xcdc5e6), ("optimizer", 0xb5e0dc)];
const TINTS: [u32; 13] = [
    0xf6c5d8, 0xc2d6ee, 0xcfe6b8, 0xf4a6a0, 0x8fc1e8, 0x9bd49b, 0xf0d264, 0xdba3e0, 0x7fd0c4,
    0xe8b07a, 0xaab0f0, 0xbfc97a, 0xe895bd,
];
/// The legend names no more phases than this.
const MOST_KEYED_PHASES: usize = 8;
/// The ground of a stretch of which a disk budget kept only an outline.
pub const OUTLINE: Color = Color::hex(0xf7f3e8);
const HOLE: Color = Color::hex(0xbdbdbd);
const MARK: Stroke = Stroke::dotted(Color::MUTED, 1.5);
/// With more marks than this, each gets a notch in place of a line.
const MOST_MARK_LINES: usize = 40;
const MOST_LABEL_ROWS: usize = 5;
const FLAG: TextStyle = TextStyle::new(18.0);
const FLAG_INSET: f64 = 9.0;

/// The strip of steps and phases above a chart.
pub(super) struct Strip<'a> {
    bands: &'a [Band],
    has_steps: bool,
    /// The phases that the legend may name: those that cover the most.
    keyed: Vec<&'a str>,
}

impl<'a> Strip<'a> {
    pub fn new(landmarks: &'a Landmarks, panel: &Panel) -> Strip<'a> {
        let bands = &landmarks.bands;
        let mut widths = std::collections::BTreeMap::new();
        for (order, band) in bands.iter().enumerate().filter(|(_, band)| band.step.is_none()) {
            widths.entry(band.name.as_str()).or_insert((order, 0.0)).1 += width(panel, band);
        }
        let mut phases: Vec<_> =
            widths.into_iter().filter(|(_, (_, width))| *width >= 8.0).collect();
        phases.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
        phases.truncate(MOST_KEYED_PHASES);
        phases.sort_by_key(|(_, (order, _))| *order);
        let keyed = phases.into_iter().map(|(name, _)| name).collect();
        Strip { bands, has_steps: bands.iter().any(|band| band.step.is_some()), keyed }
    }

    fn lane(&self, band: &Band) -> usize {
        if band.step.is_some() { 0 } else { usize::from(self.has_steps) + band.depth }
    }

    pub fn height(&self) -> f64 {
        let lanes = self.bands.iter().map(|band| self.lane(band) + 1).max();
        lanes.map_or(0.0, |lanes| lanes as f64 * LANE_HEIGHT + 4.0)
    }

    /// The phases whose name fits into none of their bands.
    pub fn legend(&self, panel: &Panel) -> Vec<(Swatch, String)> {
        let is_named = |name: &str| {
            let needed = IN_LANE.width(name) + 8.0;
            self.bands.iter().any(|band| band.name == name && width(panel, band) >= needed)
        };
        let unnamed = self.keyed.iter().filter(|name| !is_named(name));
        unnamed
            .map(|name| (Swatch::Patch(phase_color(name)), TextStyle::SMALL.fit(name, 520.0)))
            .collect()
    }

    /// Draws the strip just above `panel`.
    pub fn draw(&self, canvas: &mut Canvas, panel: &Panel) {
        let top_of = |lane: usize| panel.area.top - self.height() + lane as f64 * LANE_HEIGHT;
        let mut shade_next = false;
        for band in self.bands {
            let (top, left) = (top_of(self.lane(band)), panel.x_pixel(band.from as f64));
            let width = width(panel, band);
            let (fill, label) = match band.step {
                None => {
                    let label = IN_LANE.fit(&band.name, width - 8.0);
                    let is_readable = label == band.name || label.chars().count() >= 8;
                    (phase_color(&band.name), is_readable.then_some(label))
                }
                Some(step) => {
                    shade_next = !shade_next;
                    let labels = [format!("step {step}"), step.to_string()];
                    let label =
                        labels.into_iter().find(|label| IN_LANE.width(label) + 6.0 <= width);
                    (Color::hex(if shade_next { 0xdedede } else { 0xf0f0f0 }), label)
                }
            };
            let seam = if width > 6.0 { 1.0 } else { 0.0 };
            let corner = (left + (width - seam).max(0.5), top + LANE_HEIGHT - 2.0);
            canvas.rect(Rect::between((left, top), corner), fill);
            if let Some(label) = label {
                canvas.text((left + width / 2.0, top + LANE_HEIGHT / 2.0 - 1.0), &label, IN_LANE);
            }
        }
        let first_phases =
            self.bands.iter().filter(|band| band.step.is_none()).map(|b| self.lane(b)).min();
        for (lane, name) in [(self.has_steps.then_some(0), "Steps"), (first_phases, "Phases")] {
            if let Some(lane) = lane {
                let at = (panel.area.left - 13.0, top_of(lane) + LANE_HEIGHT / 2.0 - 1.0);
                canvas.text(at, name, IN_LANE.anchor(Anchor::End).color(Color::MUTED));
            }
        }
    }
}

/// The colour follows from the name alone, so a phase looks the same in every chart of every run.
fn phase_color(name: &str) -> Color {
    let hash =
        name.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let fixed = TRAINING_TINTS.iter().find(|own| own.0 == name);
    Color::hex(fixed.map_or(TINTS[hash as usize % TINTS.len()], |own| own.1))
}

fn width(panel: &Panel, band: &Band) -> f64 {
    panel.x_pixel(band.to as f64) - panel.x_pixel(band.from as f64)
}

pub(super) fn legend(landmarks: &Landmarks) -> Option<(Swatch, String)> {
    (!landmarks.holes.is_empty()).then(|| (Swatch::Patch(HOLE), "Events missing".to_owned()))
}

/// Shades the outline, from the top of `panel` down to `bottom`. This belongs under the data.
pub(super) fn draw_outline(canvas: &mut Canvas, panel: &Panel, bottom: f64, landmarks: &Landmarks) {
    if let Some(x) = landmarks.detail_begins {
        let right = panel.x_pixel(x as f64);
        canvas.rect(Rect { right, ..area(panel.area.top, bottom) }, OUTLINE);
    }
}

/// Gaps, marks and the start of detail, with their labels. They are placed before the panel is
/// sized, so that its data can keep clear of them.
pub(super) struct Flags<'a> {
    landmarks: &'a Landmarks,
    labels: Labels,
    /// For each mark, how far below the first row its label is, if it has one.
    drops: Vec<Option<f64>>,
}

impl<'a> Flags<'a> {
    /// `first` are labels that go before all others.
    pub fn new(
        landmarks: &'a Landmarks,
        ruler: &Panel,
        first: impl IntoIterator<Item = (u64, String, TextStyle)>,
    ) -> Flags<'a> {
        let is_crowded = landmarks.marks.len() + landmarks.holes.len() > MOST_MARK_LINES;
        let mut labels = Labels::new(if is_crowded { 1 } else { MOST_LABEL_ROWS });
        let mut place =
            |x: u64, text: &str, style| labels.place(ruler.x_pixel(x as f64), text, style);
        for (x, text, style) in first {
            place(x, &text, style);
        }
        if let Some(x) = landmarks.detail_begins {
            place(x, "detail begins", FLAG.color(Color::BROWN).bold());
        }
        for hole in &landmarks.holes {
            let lost =
                hole.events.map_or("events".into(), |events| units::counted(events, "event"));
            let cause = if hole.is_damage { "damaged" } else { "gap" };
            place(hole.to, &format!("{cause}: {lost} lost"), FLAG);
        }
        let drops = landmarks.marks.iter().map(|(x, name)| place(*x, name, FLAG)).collect();
        Flags { landmarks, labels, drops }
    }

    /// The room to leave free at the top of the panel.
    pub fn height(&self) -> f64 {
        self.labels.height() + 2.0 * FLAG_INSET
    }

    /// Says so if some marks are drawn without their names.
    pub fn omission(&self) -> Option<String> {
        let unnamed = self.drops.iter().filter(|drop| drop.is_none()).count() as u64;
        (unnamed > 0).then(|| format!("no room to name {}", units::counted(unnamed, "mark")))
    }

    /// Draws from the top of `panel` down to `bottom`.
    pub fn draw(&self, canvas: &mut Canvas, panel: &Panel, bottom: f64) {
        let (top, Landmarks { marks, holes, detail_begins, .. }) = (panel.area.top, self.landmarks);
        if let Some(x) = detail_begins.map(|x| panel.x_pixel(x as f64)) {
            canvas.line([(x, top), (x, bottom)], Stroke::solid(Color::BROWN, 2.0));
        }
        for hole in holes {
            let (left, right) = (panel.x_pixel(hole.from as f64), panel.x_pixel(hole.to as f64));
            canvas.rect(Rect { left, top, right: right.max(left + 3.0), bottom }, HOLE.alpha(0.9));
        }
        for ((x, _), drop) in marks.iter().zip(&self.drops) {
            // A line begins at its own label, so that it is not taken for that of one above.
            let x = panel.x_pixel(*x as f64);
            let top = top + drop.map_or(0.0, |drop| drop + FLAG_INSET + 4.0);
            if marks.len() <= MOST_MARK_LINES {
                canvas.line([(x, top), (x, bottom)], MARK);
            }
            canvas.polygon([(x - 5.0, top), (x + 5.0, top), (x, top + 9.0)], Color::MUTED);
        }
        self.labels.draw(canvas, top + FLAG_INSET);
    }
}
