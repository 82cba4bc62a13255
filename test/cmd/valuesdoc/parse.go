package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"
)

// entry is a documented value, or a group of entries.
type entry struct {
	key         string
	path        string
	description string
	defaultJSON string
	schema      map[string]any
	children    []entry
}

func parse(source []byte) ([]entry, error) {
	var document yaml.Node
	if err := yaml.Unmarshal(source, &document); err != nil {
		return nil, err
	}
	if len(document.Content) != 1 || document.Content[0].Kind != yaml.MappingNode {
		return nil, errors.New("want one YAML mapping")
	}
	return parseGroup("", document.Content[0])
}

func parseGroup(prefix string, group *yaml.Node) ([]entry, error) {
	var entries []entry
	for i := 0; i < len(group.Content); i += 2 {
		key, node := group.Content[i], group.Content[i+1]
		e := entry{key: key.Value, path: prefix + key.Value}
		var err error
		switch {
		case key.HeadComment != "":
			err = e.describe(key.HeadComment, node)
		case node.Kind == yaml.MappingNode && len(node.Content) > 0:
			e.children, err = parseGroup(e.path+".", node)
		default:
			err = fmt.Errorf("%s has no comment: say above it what it does", e.path)
		}
		if err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}

func (e *entry) describe(comment string, node *yaml.Node) error {
	var prose, schema []string
	for line := range strings.SplitSeq(comment, "\n") {
		line = strings.TrimPrefix(line, "# ")
		if rest, ok := strings.CutPrefix(line, "@schema "); ok {
			schema = append(schema, rest)
		} else {
			prose = append(prose, line)
		}
	}
	e.description = strings.Join(prose, " ")

	e.schema = map[string]any{}
	if err := yaml.Unmarshal([]byte(strings.Join(schema, "\n")), &e.schema); err != nil {
		return fmt.Errorf("the @schema of %s: %w", e.path, err)
	}
	if e.schema["type"] == nil && e.schema["$ref"] == nil {
		types := map[string]string{"!!str": "string", "!!bool": "boolean", "!!int": "integer", "!!seq": "array", "!!map": "object"}
		name, ok := types[node.ShortTag()]
		if !ok {
			return fmt.Errorf("the default of %s does not show its type: give one in a @schema line", e.path)
		}
		e.schema["type"] = name
	}

	var value any
	if err := node.Decode(&value); err != nil {
		return fmt.Errorf("the default of %s: %w", e.path, err)
	}
	encoded, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("the default of %s: %w", e.path, err)
	}
	e.defaultJSON = string(encoded)
	return nil
}
