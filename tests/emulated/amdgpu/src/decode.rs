//! Cuts machine code into instructions. What the formats' modules do not list is refused.

use crate::decoder::Decoder;
use crate::instruction::{Action, Instruction};
use crate::{scalar, transfers, vector_formats};

fn action(decoder: &mut Decoder) -> Option<Action> {
    match (decoder.field(26..32), decoder.field(23..32)) {
        (..0x20, _) => vector_formats::short(decoder),
        (_, 0x17d) => scalar::sop1(decoder),
        (_, 0x17e) => scalar::sopc(decoder),
        (_, 0x17f) => scalar::sopp(decoder),
        (0x2c..0x30, _) => scalar::sopk(decoder),
        (0x20..0x2c, _) => scalar::sop2(decoder),
        (0x30, _) => transfers::smem(decoder),
        (0x34, _) => vector_formats::long(decoder),
        (0x36, _) => transfers::ds(decoder),
        (0x37, _) => transfers::flat(decoder),
        (0x38, _) => transfers::mubuf(decoder),
        _ => None,
    }
}

/// Decodes a function that lies at `start`, and may use so many vector registers.
pub fn decode(text: &[u8], start: u32, vgprs: usize) -> Result<Vec<Instruction>, String> {
    let words: Vec<_> = text.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect();
    let (mut code, mut at) = (Vec::new(), 0);
    while at < words.len() {
        let address = start.wrapping_add(4 * at as u32);
        let mut decoder = Decoder::new(address, &words[at..], vgprs);
        let Some(action) = action(&mut decoder) else {
            return Err(format!(
                "the instruction {:08X} at {address:#x} is not supported",
                words[at]
            ));
        };
        code.push(Instruction { address, needs: decoder.needs, action });
        at += decoder.len;
    }
    let addresses: Vec<_> = code.iter().map(|it| it.address).collect();
    for Instruction { address, action, .. } in &mut code {
        if let Action::Branch { target, .. } = action {
            let wanted = address.wrapping_add_signed(4 + 4 * i32::from(*target as i16));
            let found = addresses.binary_search(&wanted);
            *target = found.map_err(|_| format!("the branch at {address:#x} has no target"))?;
        }
    }
    Ok(code)
}

/// A write-back and then an invalidation make one fence that acquires and releases. This counts those,
/// and leaves each one's work to its first half.
pub fn pair_fences(code: &mut [Instruction], dropped: Option<usize>) -> usize {
    let mut actions: Vec<_> = code.iter_mut().map(|it| &mut it.action).collect();
    actions.retain(|it| !matches!(it, Action::Wait { .. }));
    let mut count = 0;
    for index in 1..actions.len() {
        if let [Action::WriteBack(first), Action::Invalidate(second)] = &actions[index - 1..=index]
            && first == second
        {
            *actions[index] = Action::Nothing;
            if dropped == Some(count) {
                *actions[index - 1] = Action::Nothing;
            }
            count += 1;
        }
    }
    count
}
