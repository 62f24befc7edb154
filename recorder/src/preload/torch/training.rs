//! The steps and phases of a training loop that does not name its own.
//!
//! The backward pass and the optimizer say when they begin and end. A forward pass shows itself by
//! allocating a tensor inside a module's call, since a hook on modules would slow each of them and
//! be traced by `torch.compile`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Where spans are written.
pub trait Spans {
    /// Returns the new span's id. Ids rise.
    fn begin(&self, name: &str, step: Option<u64>) -> u64;
    fn end(&self, id: u64);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Setup,
    Forward,
    /// A tensor is made outside any module's call, under [`Awaits::AnyTensor`].
    Tensor,
    /// A forward pass without gradients, which begins no step.
    Inference,
    /// It was called on this thread.
    BackwardBegins(u32),
    BackwardEnds,
    /// True if this optimizer has stepped since the last backward pass.
    OptimizerBegins(bool),
    OptimizerEnds,
}

const SETUP: &str = "setup";
const FORWARD: &str = "forward";
const EVAL: &str = "eval";
const BACKWARD: &str = "backward";
const OPTIMIZER: &str = "optimizer";

/// What would begin a forward pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaits {
    /// A training pass is under way, or another thread trains.
    Nothing,
    /// A tensor made inside a module's call.
    Module,
    /// The same, with gradients: a pass without them is under way.
    Gradients,
    /// No module's call has been seen, so any tensor with gradients after the optimizer.
    AnyTensor,
}

/// One for each trace, so a forked child never meets its lock held.
#[derive(Default)]
pub struct Training {
    state: Mutex<State>,
    /// An [`Awaits`], which each allocation reads without the lock.
    awaits: AtomicU8,
    /// The thread that trains; 0 until that is known.
    thread: AtomicU32,
}

#[derive(Default)]
struct State {
    phase: Option<(&'static str, u64)>,
    step: Option<u64>,
    steps_begun: u64,
    /// The open step has had its optimizer. It lasts until the next begins.
    step_is_done: bool,
    is_set_up: bool,
    in_optimizer: bool,
    sees_forward: bool,
    /// A backward pass has followed a forward pass that seemed to have no gradients, as those
    /// inside an `autograd.Function` do. Then no pass is taken for inference.
    hides_gradients: bool,
    has_own_steps: bool,
    has_own_phases: bool,
}

impl Training {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn awaits(&self, thread: u32) -> Awaits {
        use Awaits::*;
        let trains = [0, thread].contains(&self.thread.load(Relaxed));
        let is_set = |awaits: &Awaits| trains && *awaits as u8 == self.awaits.load(Relaxed);
        [Module, Gradients, AnyTensor].into_iter().find(is_set).unwrap_or(Nothing)
    }

    pub fn is_set_up(&self) -> bool {
        self.state().is_set_up
    }

    /// The id of the innermost span of these, or 0.
    pub fn innermost(&self) -> u64 {
        let state = self.state();
        state.phase.map(|(_, id)| id).max(state.step).unwrap_or(0)
    }

    pub fn signal(&self, signal: Signal, spans: &dyn Spans) {
        let mut state = self.state();
        state.hides_gradients |= matches!(signal, Signal::BackwardBegins(_))
            && self.awaits.load(Relaxed) == Awaits::Gradients as u8
            && (state.step_is_done || state.steps_begun == 0);
        let signal = match signal {
            Signal::Inference if state.hides_gradients => Signal::Forward,
            other => other,
        };
        let (mut phase, begins_step) = match signal {
            Signal::Setup => (Some(SETUP), false),
            Signal::Forward | Signal::Tensor => (Some(FORWARD), state.step_is_done),
            Signal::Inference => (Some(EVAL), false),
            Signal::BackwardBegins(_) => (Some(BACKWARD), state.step_is_done),
            // An optimizer that is given a closure runs both passes inside its own step.
            Signal::BackwardEnds => (state.in_optimizer.then_some(OPTIMIZER), false),
            Signal::OptimizerBegins(again) => (Some(OPTIMIZER), state.step_is_done && again),
            Signal::OptimizerEnds => (None, false),
        };
        match signal {
            Signal::Setup => state.is_set_up = true,
            Signal::Forward | Signal::Inference => state.sees_forward = true,
            Signal::BackwardBegins(thread) => self.thread.store(thread, Relaxed),
            Signal::BackwardEnds | Signal::Tensor => {}
            Signal::OptimizerBegins(_) => state.in_optimizer = true,
            Signal::OptimizerEnds => (state.in_optimizer, state.step_is_done) = (false, true),
        }
        let awaits = match signal {
            Signal::Forward | Signal::BackwardBegins(_) => Awaits::Nothing,
            Signal::Inference => Awaits::Gradients,
            Signal::OptimizerEnds if !state.sees_forward => Awaits::AnyTensor,
            _ => Awaits::Module,
        };
        self.awaits.store(awaits as u8, Relaxed);
        if signal == Signal::Inference {
            if state.step_is_done && state.step.is_some() {
                state.enter(None, spans);
                state.end_step(spans);
            }
        } else if begins_step || (state.steps_begun == 0 && signal != Signal::Setup) {
            state.begin_step(spans);
        } else if signal == Signal::Setup && state.steps_begun > 0 {
            phase = None;
        }
        state.enter(phase, spans);
    }

    /// Call this before the program opens a process-wide span of its own.
    pub fn before_own_span(&self, name: &str, is_step: bool, spans: &dyn Spans) {
        let mut state = self.state();
        state.has_own_steps |= is_step;
        state.has_own_phases |= [SETUP, FORWARD, BACKWARD, OPTIMIZER].contains(&name);
        if is_step || state.has_own_phases || state.phase.is_some_and(|(name, _)| name == SETUP) {
            self.leave_phase(&mut state, spans);
        }
        if is_step {
            state.end_step(spans);
        }
    }

    /// Ends the program's own span, and what began inside it.
    pub fn end_own_span(&self, id: u64, spans: &dyn Spans) {
        let mut state = self.state();
        if state.phase.is_some_and(|(name, phase)| phase > id && name != BACKWARD) {
            self.leave_phase(&mut state, spans);
        }
        // Spans nest, so a step that began inside and is not done goes on as a second part.
        let is_inside = state.step.is_some_and(|step| step > id) && state.phase.is_none();
        if is_inside {
            state.end_step(spans);
        }
        spans.end(id);
        if is_inside && !state.step_is_done {
            state.step = Some(spans.begin("step", Some(state.steps_begun - 1)));
        }
        if state.is_set_up && state.steps_begun == 0 && !state.sees_forward && !state.has_own_steps
        {
            state.enter(Some(SETUP), spans);
        }
    }

    fn leave_phase(&self, state: &mut State, spans: &dyn Spans) {
        if state.phase.is_some() {
            state.enter(None, spans);
            self.awaits.store(Awaits::Module as u8, Relaxed);
        }
    }
}

impl State {
    fn enter(&mut self, name: Option<&'static str>, spans: &dyn Spans) {
        let name = name.filter(|_| !self.has_own_phases);
        if self.phase.map(|(name, _)| name) != name {
            self.phase.take().into_iter().for_each(|(_, id)| spans.end(id));
            self.phase = name.map(|name| (name, spans.begin(name, None)));
        }
    }

    fn end_step(&mut self, spans: &dyn Spans) {
        self.step.take().into_iter().for_each(|id| spans.end(id));
    }

    fn begin_step(&mut self, spans: &dyn Spans) {
        self.enter(None, spans);
        self.end_step(spans);
        self.step = (!self.has_own_steps).then(|| spans.begin("step", Some(self.steps_begun)));
        self.steps_begun += 1;
        self.step_is_done = false;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::Signal::*;
    use super::*;

    /// Spans as nested text, such as `0(forward()backward())`.
    #[derive(Default)]
    struct Text(RefCell<String>);

    impl Spans for Text {
        fn begin(&self, name: &str, step: Option<u64>) -> u64 {
            let mut text = self.0.borrow_mut();
            *text += &format!("{}(", step.map_or(name.to_owned(), |step| step.to_string()));
            text.len() as u64
        }

        fn end(&self, _: u64) {
            self.0.borrow_mut().push(')');
        }
    }

    fn spans_of(signals: &[&[Signal]]) -> String {
        let (training, text) = (Training::default(), Text::default());
        signals.concat().into_iter().for_each(|signal| training.signal(signal, &text));
        text.0.take().replace("()", " ")
    }

    const PASSES: &[Signal] = &[Forward, BackwardBegins(1), BackwardEnds];
    const UPDATE: &[Signal] = &[OptimizerBegins(false), OptimizerEnds];

    #[test]
    fn a_step_runs_from_a_forward_pass_past_its_optimizers() {
        assert_eq!(
            spans_of(&[&[Setup], PASSES, PASSES, UPDATE, PASSES, UPDATE, UPDATE]),
            "setup 0(forward backward forward backward optimizer )\
             1(forward backward optimizer optimizer "
        );
    }

    #[test]
    fn an_evaluation_is_no_step() {
        assert_eq!(
            spans_of(&[&[Setup, Inference], PASSES, UPDATE, &[Inference], PASSES]),
            "setup eval 0(forward backward optimizer )eval 1(forward backward "
        );
    }

    #[test]
    fn a_pass_that_hides_its_gradients_begins_a_step_once_that_is_known() {
        let passes = &[&[Inference], &PASSES[1..], UPDATE].concat()[..];
        assert_eq!(
            spans_of(&[&[Setup], passes, passes]),
            "setup eval 0(backward optimizer )1(forward backward optimizer "
        );
    }

    #[test]
    fn passes_inside_a_closure_belong_to_its_optimizer_step() {
        let (first, again) = (OptimizerBegins(false), OptimizerBegins(true));
        assert_eq!(
            spans_of(&[&[first], PASSES, &[OptimizerEnds, again], PASSES, &[OptimizerEnds]]),
            "0(optimizer forward backward optimizer )1(optimizer forward backward optimizer "
        );
    }

    #[test]
    fn an_unseen_forward_pass_follows_the_optimizer() {
        assert_eq!(
            spans_of(&[&[Setup], &PASSES[1..], UPDATE, &[Tensor], &PASSES[1..]]),
            "setup 0(backward optimizer )1(forward backward "
        );
    }

    #[test]
    fn a_step_that_outlasts_the_programs_phase_goes_on_outside_it() {
        let (training, text) = (Training::default(), Text::default());
        let id = text.begin("model", None);
        training.signal(Forward, &text);
        training.end_own_span(id, &text);
        training.signal(BackwardBegins(1), &text);
        assert_eq!(text.0.take(), "model(0(forward()))0(backward(");
    }

    #[test]
    fn the_programs_own_steps_and_phases_come_first() {
        let (training, text) = (Training::default(), Text::default());
        training.signal(Setup, &text);
        for (name, step) in [("step", Some(7)), ("forward", None)] {
            training.before_own_span(name, step.is_some(), &text);
            let id = text.begin(name, step);
            [PASSES, UPDATE].concat().into_iter().for_each(|signal| training.signal(signal, &text));
            training.end_own_span(id, &text);
        }
        assert_eq!(text.0.take(), "setup()7(forward()backward()optimizer())forward()");
    }
}
