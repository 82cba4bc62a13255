package main

import (
	"regexp"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/csi-outrigger/outrigger/pkg/plugin"
	"github.com/csi-outrigger/outrigger/test/released"
)

func writePlugin(p *page) {
	p.title("kubectl outrigger", "the help in pkg/plugin, and the comments on the findings' codes")
	p.add("To get the plugin, [build a release](install.md#build-a-release) and put `kubectl-outrigger` on your `PATH`.")
	root := plugin.Commands()
	p.help(root)
	commands := leaves(root)
	rows := []string{"| Command | What it does |", "|---|---|"}
	for _, command := range commands {
		name := nameOf(command)
		rows = append(rows, row([]string{"[" + code(name) + "](#" + strings.ReplaceAll(name, " ", "-") + ")", command.Short}))
	}
	p.add(strings.Join(rows, "\n"))
	for _, command := range commands {
		p.command(command)
	}
	p.add("## Findings of explain and status", "With `-o json` or `-o yaml`, each finding has one of these as its `code`.")
	p.table(p.codes("pkg/internal/plugin/diagnose"), "Code", "Meaning")
	p.add("## Findings of doctor")
	p.table(p.codes("pkg/internal/plugin/doctor"), "Code", "Meaning")
	p.add("## Findings of the audit")
	p.table(p.constants(p.parse("pkg/internal/findings/findings.go"), " Kind$"), "Finding", "Meaning")
}

func leaves(parent *cobra.Command) (commands []*cobra.Command) {
	if !parent.HasSubCommands() {
		return []*cobra.Command{parent}
	}
	for _, child := range parent.Commands() {
		commands = append(commands, leaves(child)...)
	}
	return commands
}

func nameOf(command *cobra.Command) string {
	return strings.TrimPrefix(command.CommandPath(), command.Root().CommandPath()+" ")
}

func (p *page) command(command *cobra.Command) {
	p.add("## "+nameOf(command), fenced("text", command.UseLine()))
	if command.Example == "" {
		p.fail("%s has no example", nameOf(command))
	}
	p.add(fenced("sh", unindent(command.Example)))
	p.help(command)
	var flags []entry
	command.LocalFlags().VisitAll(func(f *pflag.Flag) {
		e := entry{name: "--" + f.Name, text: prose(f.Usage)}
		if f.Shorthand != "" {
			e.name = "-" + f.Shorthand + ", " + e.name
		}
		if value := strings.Trim(f.DefValue, "[]"); value != "" && value != "false" {
			e.detail = code(value)
		}
		flags = append(flags, e)
	})
	p.table(flags, "Flag", "Default", "Meaning")
}

// help keeps an indented paragraph as it is.
func (p *page) help(command *cobra.Command) {
	if command.Long == "" {
		p.fail("%s has no help", command.CommandPath())
	}
	for paragraph := range strings.SplitSeq(command.Long, "\n\n") {
		if strings.HasPrefix(paragraph, "  ") {
			p.add(fenced("text", unindent(paragraph)))
		} else {
			p.add(prose(paragraph))
		}
	}
}

func unindent(text string) string { return regexp.MustCompile(`(?m)^  `).ReplaceAllString(text, "") }

var flagName = regexp.MustCompile(`(^|[\s(])(--[a-z][\w-]*(?:=[\w=-]+)?|-[a-zA-Z]\b)`)

// prose sets the flags in a help text as code.
func prose(text string) string { return flagName.ReplaceAllString(text, "$1`$2`") }

// codes describes those that a package's findings can have.
func (p *page) codes(directory string) []entry {
	var used []string
	for _, argument := range released.CodeArguments(p.parse(directory)) {
		used = append(used, textOf(argument, nil))
	}
	return p.listedFor(directory+"/codes.go", used)
}
