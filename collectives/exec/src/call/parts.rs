use std::borrow::Cow;

/// How an uneven operation divides a buffer: one part for each rank, measured in elements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts<'a> {
    #[doc(hidden)]
    pub counts: Cow<'a, [usize]>,
    #[doc(hidden)]
    pub displacements: Option<Cow<'a, [usize]>>,
}

impl<'a> Parts<'a> {
    /// Parts that lie end to end, in rank order.
    #[inline]
    pub fn packed(counts: &'a [usize]) -> Self {
        Self { counts: counts.into(), displacements: None }
    }

    /// Parts that each start at their displacement, in any order and with any gaps.
    #[inline]
    pub fn placed(counts: &'a [usize], displacements: &'a [usize]) -> Self {
        Self { counts: counts.into(), displacements: Some(displacements.into()) }
    }

    #[inline(always)]
    pub(super) fn borrowed(&self) -> Parts<'_> {
        let displacements = self.displacements.as_deref().map(Cow::Borrowed);
        Parts { counts: Cow::Borrowed(&self.counts), displacements }
    }

    #[inline]
    pub(super) fn into_owned(self) -> Parts<'static> {
        Parts {
            counts: self.counts.into_owned().into(),
            displacements: self.displacements.map(|table| table.into_owned().into()),
        }
    }

    /// Each part's displacement and count. An empty part's displacement is ignored, and given as 0.
    #[doc(hidden)]
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize)> {
        let mut packed_end = 0usize;
        self.counts.iter().enumerate().map(move |(rank, &count)| {
            let start = self.displacements.as_ref().map_or(packed_end, |table| table[rank]);
            packed_end = packed_end.saturating_add(count);
            (if count == 0 { 0 } else { start }, count)
        })
    }

    /// The number of elements that a buffer needs in order to hold the parts, if they suit a
    /// communicator of `ranks` ranks.
    #[doc(hidden)]
    pub fn extent(&self, ranks: usize, buffer: &str) -> Result<usize, String> {
        for (what, table) in
            [("counts", Some(&self.counts)), ("displacements", self.displacements.as_ref())]
        {
            if let Some(table) = table.filter(|table| table.len() != ranks) {
                return Err(format!("there are {} {buffer} {what} for {ranks} ranks", table.len()));
            }
        }
        Ok(self.iter().map(|(start, count)| start.saturating_add(count)).max().unwrap_or(0))
    }
}

impl<'a> From<&'a [usize]> for Parts<'a> {
    fn from(counts: &'a [usize]) -> Self {
        Self::packed(counts)
    }
}

impl<'a> From<&'a Vec<usize>> for Parts<'a> {
    fn from(counts: &'a Vec<usize>) -> Self {
        Self::packed(counts)
    }
}

impl<'a, const N: usize> From<&'a [usize; N]> for Parts<'a> {
    fn from(counts: &'a [usize; N]) -> Self {
        Self::packed(counts)
    }
}
