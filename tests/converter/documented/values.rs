//! The sections "The file" and "Values" of `docs/trace-format.md`.

/// The content of a section, read from its front.
pub struct Values {
    content: Vec<u8>,
    read: usize,
}

impl Values {
    /// The section at an offset, which must be of this kind.
    pub fn of_section(file: &[u8], offset: u64, kind: u64) -> Self {
        let section = &file[offset as usize..];
        let word = |index: usize| u32::from_le_bytes(*section[4 * index..].first_chunk().unwrap());
        let end = 16 + word(2) as usize;
        assert_eq!(crc32fast::hash(&section[4..end]), word(0));
        assert_eq!(u64::from(word(1)), kind);
        let content = zstd::decode_all(&section[16..end]).unwrap();
        assert_eq!(content.len(), word(3) as usize);
        Self { content, read: 0 }
    }

    pub fn u8(&mut self) -> u8 {
        self.read += 1;
        self.content[self.read - 1]
    }

    pub fn bool(&mut self) -> bool {
        self.u8() == 1
    }

    pub fn uint(&mut self) -> u64 {
        let byte = self.u8();
        u64::from(byte & 0x7f) | if byte >= 0x80 { self.uint() << 7 } else { 0 }
    }

    pub fn int(&mut self) -> i64 {
        let coded = self.uint();
        let half = (coded / 2).cast_signed();
        if coded.is_multiple_of(2) { half } else { -half - 1 }
    }

    pub fn list<T>(&mut self, mut value: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.uint()).map(|_| value(self)).collect()
    }

    pub fn text(&mut self) -> String {
        String::from_utf8_lossy(&self.list(Self::u8)).into_owned()
    }

    pub fn optional<T>(&mut self, value: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.bool().then(|| value(self))
    }

    pub fn choice<T: Copy>(&mut self, alternatives: &[T]) -> T {
        alternatives[self.uint() as usize]
    }

    pub fn rest(&self) -> &[u8] {
        &self.content[self.read..]
    }
}
