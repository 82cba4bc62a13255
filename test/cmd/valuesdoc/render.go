package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"strings"
)

func renderSchema(entries []entry) ([]byte, error) {
	// Helm hands "global" to every subchart.
	global := entry{key: "global", description: "Helm's values for all charts.", schema: map[string]any{"type": "object"}}
	root := groupSchema(append([]entry{global}, entries...))
	root["$schema"] = "http://json-schema.org/draft-07/schema#"
	root["$comment"] = "Generated from values.yaml by go run ./test/cmd/valuesdoc."
	root["definitions"] = map[string]any{
		"duration": map[string]any{"type": "string", "pattern": `^([0-9]+(\.[0-9]+)?(ms|s|m|h))*$`},
		"strings":  map[string]any{"type": "object", "additionalProperties": map[string]any{"type": "string"}},
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(root); err != nil {
		return nil, fmt.Errorf("encoding the schema: %w", err)
	}
	return out.Bytes(), nil
}

// groupSchema refuses unknown keys, so that a mistyped value is an error rather than ignored.
func groupSchema(entries []entry) map[string]any {
	properties := map[string]any{}
	for _, e := range entries {
		if e.children != nil {
			properties[e.key] = groupSchema(e.children)
			continue
		}
		schema := maps.Clone(e.schema)
		schema["description"] = e.description
		properties[e.key] = schema
	}
	return map[string]any{"type": "object", "additionalProperties": false, "properties": properties}
}

func renderDoc(entries []entry) []byte {
	var out bytes.Buffer
	out.WriteString(`# Chart values

<!-- Generated from charts/outrigger/values.yaml by go run ./test/cmd/valuesdoc. -->

The values of ` + "`charts/outrigger`" + `. An unknown key or a wrong type fails the install.
[Install](install.md) has examples.

| Value | Default | Meaning |
|---|---|---|
`)
	writeRows(&out, entries)
	return out.Bytes()
}

func writeRows(out *bytes.Buffer, entries []entry) {
	cell := strings.NewReplacer("|", `\|`)
	for _, e := range entries {
		if e.children != nil {
			writeRows(out, e.children)
			continue
		}
		meaning := e.description
		if choices, ok := e.schema["enum"].([]any); ok {
			quoted := make([]string, len(choices))
			for i, choice := range choices {
				quoted[i] = fmt.Sprintf("`%v`", choice)
			}
			meaning += " One of " + strings.Join(quoted, ", ") + "."
		}
		// The spaces let a long default wrap.
		value := strings.ReplaceAll(e.defaultJSON, `,"`, `, "`)
		fmt.Fprintf(out, "| `%s` | `%s` | %s |\n", e.path, cell.Replace(value), cell.Replace(meaning))
	}
}
