//! Turns a fuzzer's bytes into choices. Once they run out, every choice is the first.

pub struct Dice<'a> {
    bytes: &'a [u8],
    /// Out of 256, how many numbers lie at the edges of their range.
    wildness: u8,
}

/// A change to some bytes.
pub struct Edit {
    at: usize,
    removed: usize,
    inserted: Vec<u8>,
}

impl Edit {
    /// Which of several parts it falls in.
    pub fn part(&self, parts: usize) -> usize {
        self.at % 251 % parts
    }

    pub fn apply(&self, bytes: &mut Vec<u8>) {
        let at = self.at % (bytes.len() + 1);
        bytes.splice(at..bytes.len().min(at + self.removed), self.inserted.iter().copied());
    }
}

impl<'a> Dice<'a> {
    pub fn new(bytes: &'a [u8]) -> Dice<'a> {
        let mut dice = Dice { bytes, wildness: 0 };
        dice.wildness = dice.pick(&[0, 2, 8, 64]);
        dice
    }

    pub fn is_spent(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.bytes.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, end: u64) -> u64 {
        u64::from(self.byte()) % end
    }

    pub fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// Mostly `usual`; otherwise near a power of two, or near 0 from either side.
    pub fn or_wild(&mut self, usual: u64) -> u64 {
        if u8::MAX - self.byte() >= self.wildness {
            return usual;
        }
        let edge = self.pick(&[0, 0, 1 << 63, 1 << 62, 1 << 53, 1 << 40, 1 << 32]);
        u64::wrapping_add(edge, self.below(4)).wrapping_sub(2)
    }

    pub fn size(&mut self) -> u64 {
        let usual = self.below(9) << self.pick(&[9, 20, 3, 23]);
        self.or_wild(usual)
    }

    pub fn id(&mut self) -> u64 {
        let usual = self.below(4);
        self.or_wild(usual)
    }

    pub fn address(&mut self) -> u64 {
        let usual = (1 << 40) + (self.below(16) << self.pick(&[21, 9]));
        self.or_wild(usual)
    }

    pub fn text(&mut self) -> String {
        let texts = ["forward", "step", "", "/home/é/a b.py", "_ZN1a1bE", "\x1b\n\t=<\"", "a::<b"];
        self.pick(&texts).to_owned()
    }

    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.below(4) < 3).then(|| make(self))
    }

    pub fn few<T>(&mut self, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(4)).map(|_| make(self)).collect()
    }

    pub fn edit(&mut self) -> Edit {
        let at = usize::from(u16::from_le_bytes([self.byte(), self.byte()]));
        let (removed, inserted) = match self.below(8) {
            // The largest number in each of the format's two codings.
            0 => (1, [&[253][..], &[255; 8]].concat()),
            1 => (1, [&[0][..], &[255; 8]].concat()),
            2 => (self.byte().into(), Vec::new()),
            _ => (1, vec![self.byte() >> self.below(8)]),
        };
        Edit { at, removed, inserted }
    }
}
