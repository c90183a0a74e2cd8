//! The manual page and shell completions, made from the options themselves.

use clap::Command;
use clap_complete::Shell;

use crate::console;
use crate::status::Status;

/// Print the completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(selvedge completions bash)")]
pub struct Completions {
    /// The shell
    shell: Shell,
}

pub fn completions(args: Completions, tool: Command) -> Status {
    // The generators would offer hidden commands too.
    let public: Vec<_> = tool.get_subcommands().filter(|command| !command.is_hide_set()).cloned().collect();
    let mut tool =
        Command::new("selvedge").version(env!("CARGO_PKG_VERSION")).args(tool.get_arguments()).subcommands(public);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut tool, "selvedge", &mut script);
    console::print(String::from_utf8_lossy(&script).trim_end());
    Status::Success
}

/// One page, with the help of each command as a section.
pub fn page(tool: Command) -> Status {
    let mut tool = tool.disable_help_subcommand(true);
    tool.build();
    let (version, about) = (env!("CARGO_PKG_VERSION"), tool.get_about().unwrap_or_default());
    let mut page = format!(".TH SELVEDGE 1 \"\" \"selvedge {version}\"\n.SH NAME\nselvedge \\- {about}\n");
    page += &section("DESCRIPTION", &mut tool);
    for command in tool.get_subcommands_mut().filter(|command| !command.is_hide_set()) {
        page += &section(&format!("SELVEDGE {}", command.get_name().to_uppercase()), command);
    }
    page += ".SH ENVIRONMENT\n";
    for setting in selvedge::Settings::default().entries() {
        page += &format!(".TP\n.B {}\n{} Default: {}.\n", setting.name, escape(setting.help), escape(&setting.value));
    }
    console::print(page.trim_end());
    Status::Success
}

fn section(title: &str, command: &mut Command) -> String {
    format!(".SH \"{title}\"\n.nf\n{}\n.fi\n", escape(&command.render_long_help().to_string()))
}

fn escape(text: &str) -> String {
    let line = |line: &str| format!("\\&{}", line.replace('\\', "\\e").replace('-', "\\-").replace('`', ""));
    text.lines().map(line).collect::<Vec<_>>().join("\n")
}
