//! Symbolic values. Equal expressions share one node, so a sum costs the size of its last fold, and
//! two values are the same bits exactly when they are the same [`Value`].

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::{Contents, Term};

/// An expression's number, which is higher than those of its operands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(u32);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Expression {
    Input { rank: u32, index: u32, scaled: bool },
    Fold { operands: Rc<[Value]>, is_final: bool },
}

#[derive(Default)]
pub struct Values {
    expressions: Vec<Expression>,
    numbers: HashMap<Expression, Value>,
}

impl Values {
    pub fn intern(&mut self, expression: Expression) -> Value {
        *self.numbers.entry(expression).or_insert_with_key(|expression| {
            self.expressions.push(expression.clone());
            Value(self.expressions.len() as u32 - 1)
        })
    }

    pub fn expression(&self, value: Value) -> &Expression {
        &self.expressions[value.0 as usize]
    }

    pub fn is_final(&self, value: Value) -> bool {
        matches!(self.expression(value), Expression::Fold { is_final: true, .. })
    }

    /// Whether it is one fold of inputs, whose ranks count up from 0.
    pub fn is_one_fold_in_rank_order(&self, value: Value) -> bool {
        let Expression::Fold { operands, .. } = self.expression(value) else { return false };
        (0..).zip(operands.iter()).all(|(position, &operand)| {
            matches!(*self.expression(operand), Expression::Input { rank, .. } if rank == position)
        })
    }

    /// The multiset of inputs in `value`, in its shortest form.
    pub fn contents(&self, value: Value) -> Contents {
        // Highest first, each node is expanded once however many paths lead to it.
        let mut pending = BTreeMap::from([(value, 1u64)]);
        let mut inputs = Vec::new();
        while let Some((value, times)) = pending.pop_last() {
            match *self.expression(value) {
                Expression::Input { rank, index, scaled } => {
                    inputs.push((index, scaled, rank, times));
                }
                Expression::Fold { ref operands, .. } => {
                    for &operand in operands.iter() {
                        let count = pending.entry(operand).or_default();
                        *count = count.saturating_add(times);
                    }
                }
            }
        }
        inputs.sort_unstable();
        let mut terms: Vec<Term> = Vec::new();
        for (index, scaled, rank, times) in inputs {
            let continues = |last: &Term| {
                (last.index, last.scaled, last.ranks.end, last.times)
                    == (index, scaled, rank, times)
            };
            match terms.last_mut() {
                Some(last) if continues(last) => last.ranks.end += 1,
                _ => terms.push(Term { ranks: rank..rank + 1, index, scaled, times }),
            }
        }
        Contents(terms)
    }
}
