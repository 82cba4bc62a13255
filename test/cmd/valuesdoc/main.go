// Command valuesdoc writes the chart's values.schema.json and docs/values.md
// from the comments in its values.yaml. Run it from the repository's root.
package main

import (
	"fmt"
	"os"
)

const (
	valuesFile = "charts/outrigger/values.yaml"
	schemaFile = "charts/outrigger/values.schema.json"
	docFile    = "docs/values.md"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "valuesdoc:", err)
		os.Exit(1)
	}
}

func run() error {
	source, err := os.ReadFile(valuesFile)
	if err != nil {
		return fmt.Errorf("run this from the repository's root: %w", err)
	}
	entries, err := parse(source)
	if err != nil {
		return fmt.Errorf("%s: %w", valuesFile, err)
	}
	schema, err := renderSchema(entries)
	if err != nil {
		return err
	}
	if err := os.WriteFile(schemaFile, schema, 0o644); err != nil {
		return err
	}
	return os.WriteFile(docFile, renderDoc(entries), 0o644)
}
