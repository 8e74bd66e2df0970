//! Where a Program passes messages on. Those go as parcels, which can cross several links without moving.

use anyccl_plan::{Operand, Program};

/// For each of a Program's links, whether some move sends on it what it has just received from other ranks.
pub fn relays(program: &Program) -> Vec<bool> {
    let mut relays = vec![false; program.links.len()];
    let peer = |link: usize| program.links[link].peer;
    for instruction in &program.moves {
        let mut givers: Vec<_> = links(program.sources(instruction)).map(peer).collect();
        givers.sort_unstable();
        for link in links(program.destinations(instruction)) {
            relays[link] |= !givers.is_empty() && givers.binary_search(&peer(link)).is_err();
        }
    }
    relays
}

fn links(ends: &[Operand]) -> impl Iterator<Item = usize> {
    ends.iter().filter_map(|end| match *end {
        Operand::Link(link) => Some(link as usize),
        Operand::Chunk(_) => None,
    })
}

#[cfg(test)]
mod tests {
    use anyccl_plan::{Algorithm, Collective, Inputs, Shape, lower};

    use super::*;

    /// The ranks to which rank 1 passes messages on in an all-reduce.
    fn relayed_to(algorithm: Algorithm, ranks: u32) -> Vec<u32> {
        let shape = Shape { collective: Collective::AllReduce, ranks, root: 0 };
        let program = lower(&algorithm.plan(shape, 1).unwrap(), Inputs::Plain);
        let links = program.links.iter().zip(relays(&program));
        links.filter_map(|(link, relays)| relays.then_some(link.peer)).collect()
    }

    #[test]
    fn an_answer_is_no_relay() {
        assert_eq!(relayed_to(Algorithm::Ring, 4), [2]);
        assert_eq!(relayed_to(Algorithm::Ring, 2), [0u32; 0]);
        assert_eq!(relayed_to(Algorithm::Direct, 4), [0u32; 0]);
    }
}
