//! Which of a provider's cards a rank takes.

use std::net::IpAddr;

use anyccl_os::Nic;
use anyccl_transport::transports::Card;

use super::info::Profile;
use crate::net::interfaces::{allows_interface, allows_nic, for_rdma};

/// Gives what says how early a card comes for this rank, or why it may not be used.
pub fn place_of(profile: &Profile) -> impl Fn(&Card) -> Result<usize, String> {
    let listed = std::cell::LazyCell::new(|| if_addrs::get_if_addrs().unwrap_or_default());
    move |card| {
        let named = |ip: IpAddr| listed.iter().find(|it| it.ip() == ip).map(|it| &*it.name);
        let (names, nics) = (profile.interfaces.as_deref(), &profile.placement.nics);
        place_among(nics, names, card, card.ip.and_then(named))
    }
}

/// `interface` is the one that has the card's address, if it has any. `names` is `ANYCCL_IFNAME`.
fn place_among(
    nics: &[Nic],
    names: Option<&str>,
    card: &Card,
    interface: Option<&str>,
) -> Result<usize, String> {
    // The ports of one card can share their device and their PCI address.
    let by_interface = |nic: &Nic| interface.is_some_and(|name| nic.carries(name));
    let by_name = |nic: &Nic| nic.rdma_device.as_ref() == Some(&card.name);
    let by_bus = |nic: &Nic| card.pci_address.as_deref() == Some(nic.pci_address());
    let ways: [&dyn Fn(&Nic) -> bool; 3] = [&by_interface, &by_name, &by_bus];
    let place = ways.into_iter().find_map(|is_it| nics.iter().position(is_it));
    let names = for_rdma(names);
    let is_allowed = match (interface, place) {
        (Some(name), _) => allows_interface(names, name),
        (None, Some(place)) => allows_nic(names, &nics[place]),
        (None, None) => true,
    };
    let on = interface.or_else(|| nics[place?].interface.as_deref());
    is_allowed.then_some(place.unwrap_or(nics.len())).ok_or_else(|| {
        let on = on.map(|name| format!(" on {name}")).unwrap_or_default();
        format!("ANYCCL_IFNAME rules out every RDMA card, such as {}{on}", card.name)
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use anyccl_os::HostTopology;

    use super::*;

    /// Three cards, of which the last is the nearest and has no interface.
    fn nics() -> Vec<Nic> {
        let root = tempfile::tempdir().unwrap();
        let add = |bus: usize, class: &str, name: String, files: &[(&str, &str)]| {
            let folder = format!("sys/devices/pci0000:00/0000:0{bus}:00.0/{class}/{name}");
            let (folder, list) =
                (root.path().join(folder), root.path().join("sys/class").join(class));
            for (file, text) in files {
                fs::create_dir_all(folder.join(file).parent().unwrap()).unwrap();
                fs::write(folder.join(file), text).unwrap();
            }
            fs::create_dir_all(&list).and_then(|()| symlink(folder, list.join(name))).unwrap();
        };
        for bus in 0..3 {
            add(bus, "infiniband", format!("mlx5_{bus}"), &[("ports/1/state", "4: ACTIVE")]);
        }
        (0..2).for_each(|bus| add(bus, "net", format!("ib{bus}"), &[("operstate", "up")]));
        HostTopology::read(root.path()).nics().iter().rev().cloned().collect()
    }

    fn named(name: &str) -> Card {
        Card { name: name.into(), ..Card::default() }
    }

    #[test]
    fn a_card_has_the_place_of_its_nic_by_name_bus_or_interface() {
        let (nics, other) = (nics(), named("other"));
        let place = |card: &Card, interface| place_among(&nics, None, card, interface).unwrap();
        assert_eq!(["mlx5_0", "mlx5_1", "mlx5_2"].map(|it| place(&named(it), None)), [2, 1, 0]);
        assert_eq!(place(&Card { pci_address: Some("0000:01:00.0".into()), ..named("") }, None), 1);
        assert_eq!([place(&other, Some("ib0.8001")), place(&other, None)], [2, 3]);
    }

    #[test]
    fn the_names_of_interfaces_rule_out_cards_that_have_another() {
        let nics = nics();
        let place = |card, on| place_among(&nics, Some("ib0"), &named(card), on);
        assert_eq!([place("mlx5_0", Some("ib0")), place("mlx5_2", None)], [Ok(2), Ok(0)]);
        let refusal = Err("ANYCCL_IFNAME rules out every RDMA card, such as mlx5_1 on ib1".into());
        assert_eq!(
            [place("mlx5_1", None), place("mlx5_1", Some("ib1"))],
            [refusal.clone(), refusal]
        );
    }

    #[test]
    fn names_that_are_only_for_sockets_rule_out_no_card() {
        let (nics, names) = (nics(), Some("tcp:eth0"));
        for on in [None, Some("ib1")] {
            assert_eq!(place_among(&nics, names, &named("mlx5_1"), on), Ok(1));
        }
        assert!(crate::has_use_for_nic(names, &nics[1]) && !allows_nic(names, &nics[1]));
        assert!(allows_nic(Some("tcp:=ib1"), &nics[1]));
    }
}
