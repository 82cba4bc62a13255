package main

import "strings"

const wellknown = "pkg/wellknown"

// names returns the constants of pkg/wellknown that start with a word, and checks that each says where it is found.
func (p *page) names(word string) []entry {
	entries := p.constants(p.parse(wellknown), "^"+word+"[A-Z]")
	for _, e := range entries {
		if e.detail == "" || (word == "Reason") != (e.eventType != "") {
			p.fail("the comment of %s must say on which object it is, and for an event Normal or Warning", e.name)
		}
	}
	return sorted(entries)
}

func writeClassKeys(p *page) {
	const upstream = "pkg/internal/translate/secrets.go"
	p.title("Class keys", wellknown+" and "+upstream)
	p.add("[Set a class's policy](storageclass.md) has examples, and the tokens of templates.",
		"## Outrigger's keys", "Each is an annotation of the class, or else a parameter. None reaches the driver.")
	keys := p.names("Class")
	for i := range keys {
		if strings.HasSuffix(keys[i].name, ".") {
			keys[i].name += "<name>"
		}
	}
	p.table(keys, "Key", "On", "Value")
	p.add("## Upstream's keys", "These are parameters of a StorageClass. All other parameters go to the driver untouched.")
	p.table(p.listed(upstream), "Key", "Value")
}

func writeEvents(p *page) {
	p.title("Events", wellknown)
	p.add("`kubectl describe` shows them. On the content of a group of snapshots, most of a snapshot's reasons start with `Group`.")
	p.table(p.names("Reason"), "Reason", "Type", "On", "Meaning")
}

func writeAnnotations(p *page) {
	p.title("Annotations, labels and finalizers", wellknown)
	p.add("What Outrigger reads and writes on objects. [Class keys](class-keys.md) has those of classes.", "## Annotations")
	p.table(p.names("Ann"), "Annotation", "On", "Meaning")
	p.add("## Labels")
	p.table(p.names("Label"), "Label", "On", "Meaning")
	p.add("## Finalizers")
	p.table(append(p.listed(wellknown+"/names.go"), p.names("Finalizer")...), "Finalizer", "On", "Meaning")
	p.add("## Values of `retained`")
	p.table(p.constants(p.parse(wellknown), "^Retained"), "Value", "Meaning")
	p.add("## Values of `cause`")
	p.table(p.constants(p.parse(wellknown), "^Cause"), "Value", "Meaning")
}
