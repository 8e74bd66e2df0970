//! Reads the MessagePack in which a code object describes its kernels.

pub enum Node<'a> {
    Number(u64),
    Text(&'a str),
    /// An array, or a map's keys and values in turn.
    List(Vec<Node<'a>>),
}

fn number(bytes: &mut &[u8], size: usize) -> Option<u64> {
    Some(bytes.split_off(..size)?.iter().fold(0, |high, &low| high << 8 | u64::from(low)))
}

impl<'a> Node<'a> {
    /// Takes one from the front of `bytes`.
    pub fn read(bytes: &mut &'a [u8]) -> Option<Self> {
        let text = |bytes: &mut &'a [u8], len: u64| {
            str::from_utf8(bytes.split_off(..len as usize)?).ok().map(Self::Text)
        };
        let list = |bytes: &mut &'a [u8], len: u64| {
            (0..len).map(|_| Self::read(bytes)).collect::<Option<_>>().map(Self::List)
        };
        match number(bytes, 1)? {
            tag @ ..0x80 => Some(Self::Number(tag)),
            tag @ 0x80..0x90 => list(bytes, 2 * (tag & 15)),
            tag @ 0x90..0xa0 => list(bytes, tag & 15),
            tag @ 0xa0..0xc0 => text(bytes, tag & 31),
            tag @ (0xc2 | 0xc3) => Some(Self::Number(tag & 1)),
            tag @ 0xcc..=0xcf => number(bytes, 1 << (tag & 3)).map(Self::Number),
            0xd9 => number(bytes, 1).and_then(|len| text(bytes, len)),
            0xdc => number(bytes, 2).and_then(|len| list(bytes, len)),
            0xde => number(bytes, 2).and_then(|len| list(bytes, 2 * len)),
            _ => None,
        }
    }

    fn get(&self, key: &str) -> Option<&Self> {
        let Self::List(items) = self else { return None };
        items.chunks_exact(2).find(|it| matches!(it[0], Self::Text(name) if name == key))?.last()
    }

    /// A missing list is empty.
    pub fn list(&self, key: &str) -> &[Self] {
        if let Some(Self::List(items)) = self.get(key) { items } else { &[] }
    }

    pub fn number(&self, key: &str) -> Result<usize, String> {
        match self.get(key) {
            Some(&Self::Number(number)) if number < 1 << 31 => Ok(number as usize),
            _ => Err(format!("the metadata has no number for `{key}`")),
        }
    }

    pub fn text(&self, key: &str) -> Result<&'a str, String> {
        match self.get(key) {
            Some(Self::Text(text)) => Ok(text),
            _ => Err(format!("the metadata has no text for `{key}`")),
        }
    }
}
