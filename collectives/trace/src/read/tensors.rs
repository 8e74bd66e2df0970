//! The tensors among a node's arguments.

use anyccl_hal::DataType;
use serde_json::Value;

use super::builder::Sizes;
use super::names::{Element, clipped, element};
use super::nodes::Arguments;
use crate::Result;

/// One argument: a tensor, or lists of them.
#[derive(Clone, Default)]
pub struct Tensors {
    /// The elements of each.
    pub counts: Vec<u64>,
    /// The type of each.
    pub elements: Vec<Element>,
}

impl Tensors {
    pub fn at(arguments: &Arguments, position: usize) -> Result<Self> {
        let types = arguments.types.get(position).and_then(Value::as_str).unwrap_or_default();
        let mut names =
            types.split("Tensor(").skip(1).map(|rest| rest.split(')').next().unwrap_or(rest));
        let (mut all, mut pending) =
            (Self::default(), Vec::from_iter(arguments.values.get(position)));
        while let Some(value) = pending.pop() {
            match value.as_array().map_or(&[][..], Vec::as_slice) {
                [Value::Number(_), _, _, count, size, ..] => {
                    let sizes = count.as_u64().zip(size.as_u64().filter(|&size| size <= 64));
                    let (count, size) = sizes.ok_or_else(|| {
                        let [count, size] = [count, size].map(|it| clipped(&it.to_string()));
                        format!("a tensor has {count} elements of {size} bytes")
                    })?;
                    // A type that is not known is moved as its bytes.
                    let known = names.next().and_then(|name| element(name).ok());
                    all.elements.push(known.unwrap_or((DataType::U8, size.max(1))));
                    all.counts.push(count);
                }
                items => pending.extend(items.iter().rev()),
            }
        }
        Ok(all)
    }

    /// A list has a part for each of its tensors, and a single tensor those of `splits`.
    pub fn sizes(&self, splits: Vec<u64>) -> Sizes {
        let total = self.counts.iter().fold(0u64, |sum, &count| sum.saturating_add(count));
        match &self.counts[..] {
            [_] => (total, splits),
            counts if counts.iter().all(|&count| count == counts[0]) => (total, Vec::new()),
            counts => (total, counts.to_vec()),
        }
    }
}

pub fn splits(value: Option<&Value>) -> Result<Vec<u64>> {
    let items = value.and_then(Value::as_array).into_iter().flatten();
    items
        .map(|item| {
            item.as_u64().ok_or_else(|| "a split is no count; is the list cut short?".into())
        })
        .collect()
}
