//! The live view: takes over the terminal, draws, reads keys, and gives the terminal back.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use crossterm::style::{ContentStyle, PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};

use super::watcher::Watcher;
use crate::diagnose::watch::{View, Watched};
use crate::render::watch::{self as render, Line, Tone};

/// How soon findings appear once they are ready.
const TICK: Duration = Duration::from_millis(200);
const PAGE_ROWS: isize = 10;

/// While this exists, the terminal is ours.
struct Screen {
    /// What it shows, and at which size.
    shown: (Vec<Line>, (u16, u16)),
}

impl Screen {
    fn take() -> io::Result<Screen> {
        give_back_on_signals()?;
        terminal::enable_raw_mode()?;
        let screen = Screen { shown: Default::default() };
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(screen)
    }

    /// Writes only the lines that have changed, so that text can be selected and a slow link keeps up.
    fn draw(&mut self, lines: Vec<Line>, size: (u16, u16)) -> io::Result<()> {
        let mut out = Vec::new();
        for (row, line) in (0..size.1).zip(&lines) {
            if self.shown.1 != size || self.shown.0.get(usize::from(row)) != Some(line) {
                let text = PrintStyledContent(style(line).apply(line.clipped(size.0.into())));
                queue!(out, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine), text)?;
            }
        }
        self.shown = (lines, size);
        let mut terminal = io::stdout().lock();
        terminal.write_all(&out).and_then(|()| terminal.flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

fn give_back() {
    // A terminal that is gone needs no tidying.
    let _ = execute!(
        io::stdout(),
        cursor::Show,
        terminal::EnableLineWrap,
        terminal::LeaveAlternateScreen
    );
    let _ = terminal::disable_raw_mode();
}

fn give_back_on_signals() -> io::Result<()> {
    #[cfg(unix)]
    {
        use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
        let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        std::thread::Builder::new().spawn(move || {
            for signal in &mut signals {
                let _no_more_drawing = io::stdout().lock();
                give_back();
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        })?;
    }
    Ok(())
}

fn style(line: &Line) -> ContentStyle {
    let plain = ContentStyle::new();
    let style = match line.tone {
        Tone::Plain => plain,
        Tone::Heading => plain.bold(),
        Tone::Faint => plain.dim(),
        Tone::Chart => plain.dark_cyan(),
        Tone::Good => plain.dark_green(),
        Tone::Warning => plain.dark_yellow(),
        Tone::Alarm => plain.dark_red().bold(),
    };
    if line.is_selected { style.reverse() } else { style }
}

/// What the keys have chosen.
#[derive(Default)]
struct Choices {
    /// The path and the name of a process. With none, the view follows the most alarming.
    selected: Option<(String, String)>,
    is_paused: bool,
}

impl Choices {
    fn index(&self, view: &View) -> usize {
        let is_selected = |own: &Watched| {
            self.selected
                .as_ref()
                .is_some_and(|(path, name)| (path, name) == (&own.glance.path, &own.glance.name))
        };
        view.processes.iter().position(is_selected).unwrap_or(0)
    }

    fn step(&mut self, rows: isize, view: &View) {
        let index = self
            .index(view)
            .saturating_add_signed(rows)
            .min(view.processes.len().saturating_sub(1));
        self.selected =
            view.processes.get(index).map(|own| (own.glance.path.clone(), own.glance.name.clone()));
    }

    fn lines(&self, view: &View, title: &str, (width, height): (u16, u16)) -> Vec<Line> {
        let height = usize::from(height).saturating_sub(1);
        let mut lines = render::screen(view, self.index(view), width.into(), height);
        lines.resize(height, Line::default());
        let time = chrono::DateTime::from_timestamp_micros(view.unix_us as i64).unwrap_or_default();
        let time = time.with_timezone(&chrono::Local).format("%H:%M:%S");
        let (tone, state, space) = match self.is_paused {
            true => (Tone::Warning, "PAUSED at ", "goes on"),
            false => (Tone::Faint, "", "pauses"),
        };
        lines.push(Line::new(
            tone,
            &format!("{state}{time}   q quits   ↑↓ choose   space {space}   {title}"),
        ));
        lines
    }
}

pub fn run(mut watcher: Watcher, title: &str, interval: Duration) -> io::Result<()> {
    let (mut screen, mut choices) = (Screen::take()?, Choices::default());
    let (mut refreshed, mut has_news) = (Instant::now(), true);
    loop {
        if !choices.is_paused && refreshed.elapsed() >= interval {
            watcher.refresh();
            (refreshed, has_news) = (Instant::now(), true);
        }
        if has_news && !choices.is_paused {
            watcher.ask(choices.selected.as_ref().map(|own| own.0.as_str()));
        }
        if has_news || (!choices.is_paused && watcher.collect()) {
            let size = terminal::size()?;
            screen.draw(choices.lines(&watcher.view(), title, size), size)?;
        }
        let until_due = interval.saturating_sub(refreshed.elapsed());
        has_news = event::poll(if choices.is_paused { TICK } else { TICK.min(until_due) })?;
        let Some(Event::Key(key)) = has_news.then(event::read).transpose()? else { continue };
        let rows = match key.code {
            _ if key.kind == KeyEventKind::Release => continue,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char(' ' | 'p') => {
                choices.is_paused ^= true;
                continue;
            }
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -PAGE_ROWS,
            KeyCode::PageDown => PAGE_ROWS,
            KeyCode::End => isize::MAX,
            KeyCode::Home => {
                choices.selected = None;
                continue;
            }
            _ => continue,
        };
        choices.step(rows, &watcher.view());
    }
}
