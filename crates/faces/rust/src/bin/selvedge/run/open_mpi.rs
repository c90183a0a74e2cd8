//! Chooses the face for an Open MPI job, within what its build, its programs and its own parameters allow.

use std::ffi::{OsStr, OsString};

use super::Face;
use super::job::Job;
use super::plan::Route;

/// The face, and the component of each framework that leads to it.
const COMPONENTS: [(Face, &[(&str, &str)]); 2] =
    [(Face::Ucp, &[("pml", "ucx")]), (Face::Fabric, &[("pml", "cm"), ("mtl", "ofi")])];
/// By default Open MPI takes UCX only on certain devices.
const ANY_DEVICE: [(&str, &str); 2] = [("opal_common_ucx_tls", "any"), ("opal_common_ucx_devices", "any")];
const PROVIDER_LISTS: [&str; 2] = ["opal_common_ofi_provider_include", "mtl_ofi_provider_include"];

pub fn variable(parameter: &str) -> String {
    format!("OMPI_MCA_{parameter}")
}

/// What the user or the site has set a parameter to.
fn given(command: &[OsString], name: &str) -> Option<String> {
    let is_option = |word: &OsString| ["mca", "gmca", "omca"].contains(&word.to_string_lossy().trim_start_matches('-'));
    let option = command.windows(3).find(|words| is_option(&words[0]) && words[1] == name);
    let value = option.map(|words| words[2].clone()).or_else(|| std::env::var_os(variable(name)))?;
    Some(value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

/// Whether a choice of components, such as `ucx,ob1` or `^ucx`, allows one.
fn allows(choice: &str, component: &str) -> bool {
    choice.trim_start_matches('^').split(',').any(|name| name.trim() == component) != choice.starts_with('^')
}

/// Whether a choice leaves room for `ours`, which is one component or leaves one out.
pub fn leaves_room(choice: &OsStr, ours: &OsStr) -> bool {
    choice == ours || !super::starts_with(ours, "^") && allows(&choice.to_string_lossy(), &ours.to_string_lossy())
}

/// The way onto Selvedge, or why there is none.
pub fn route(job: &Job, command: &[OsString], wanted: Option<Face>) -> Result<Route, String> {
    let is_on = |value: String| !["0", "no", "false"].contains(&&*value);
    let asks_for_ulfm = command.windows(2).any(|words| words[0] == "--with-ft" && words[1] != "no");
    if asks_for_ulfm || given(command, "mpi_ft_enable").is_some_and(is_on) {
        return Err("Open MPI has ULFM only with its own transports".into());
    }
    let parts = job.ask("ompi_info", "--parsable");
    let obstacle = |face, components: &[(&str, &str)]| {
        if face == Face::Ucp && job.uses_sessions {
            return Some("Open MPI has no sessions over UCX".to_owned());
        }
        components.iter().find_map(|(framework, component)| match given(command, framework) {
            Some(choice) if !allows(&choice, component) => Some(format!("{framework}={choice} leaves out {component}")),
            _ if parts.as_ref().is_some_and(|parts| !parts.contains(&format!("mca:{framework}:{component}:"))) => {
                Some(format!("this Open MPI has no {framework} {component}"))
            }
            _ => None,
        })
    };
    let candidates = COMPONENTS.into_iter().filter(|(face, _)| wanted.is_none_or(|wanted| wanted == *face));
    let (open, closed): (Vec<_>, Vec<_>) = candidates.partition(|(face, parts)| obstacle(*face, parts).is_none());
    let Some(&(face, components)) = open.first() else {
        return Err(closed
            .iter()
            .filter_map(|(face, parts)| obstacle(*face, parts))
            .collect::<Vec<_>>()
            .join(", and "));
    };

    let mut parameters = if face == Face::Ucp { ANY_DEVICE.to_vec() } else { Vec::new() };
    parameters.extend(PROVIDER_LISTS.into_iter().filter(|it| given(command, it).is_some()).map(|it| (it, "selvedge")));
    let is_known = parts.is_some() || wanted.is_some();
    if is_known {
        parameters.extend(components);
        // Each of these needs the other, so a choice of either leaves both to the user.
        if given(command, "btl").or(given(command, "osc")).is_none() {
            let (btl, osc) = if face == Face::Ucp { ("self", "ucx,sm") } else { ("ofi,self", "rdma,sm") };
            parameters.extend([("btl", btl), ("osc", osc)]);
        }
    } else if face == Face::Fabric && given(command, "pml").is_none() {
        parameters.push(("pml", "^ucx"));
    }
    // To name a component that it lacks would stop an unknown Open MPI. Left to choose, it prefers these.
    let faces = if is_known { vec![face] } else { open.iter().map(|(face, _)| *face).collect() };
    Ok(Route {
        faces,
        needed: parameters.into_iter().map(|(name, value)| (variable(name), value)).collect(),
        wanted: vec![],
    })
}

#[test]
fn a_choice_of_components_is_a_list_or_what_it_leaves_out() {
    for (choice, allowed) in [("ucx", true), ("ob1,ucx", true), ("ob1", false), ("^ucx", false), ("^ob1,cm", true)] {
        assert_eq!(allows(choice, "ucx"), allowed, "{choice}");
    }
}
