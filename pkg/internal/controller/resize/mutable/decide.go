package mutable

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is pure.

// key is one mutable key of a class.
type key struct {
	template translate.Template
	// mistake is why it has no template.
	mistake error
}

// wish is what a class's keys ask for one volume. Both maps go by the driver's parameter name, and each key is in one of them.
type wish struct {
	values   map[string]string
	problems map[string]error
}

// wishFor fills in a class's keys. Without a namespace, those that read it have the given problem.
func wishFor(keys map[string]key, in translate.Input, noNamespace error) wish {
	w := wish{values: map[string]string{}, problems: map[string]error{}}
	for name, k := range keys {
		if value, err := k.render(name, in, noNamespace); err != nil {
			w.problems[name] = err
		} else {
			w.values[name] = value
		}
	}
	return w
}

func (k key) render(name string, in translate.Input, noNamespace error) (string, error) {
	switch {
	case k.mistake != nil:
		return "", k.mistake
	case in.Namespace == nil && slices.ContainsFunc(k.template.Tokens(), translate.Token.ReadsNamespace):
		return "", noNamespace
	}
	return in.Render(name, k.template)
}

// without leaves out the names that an attributes class has.
func (w wish) without(names []string) wish {
	left := wish{values: maps.Clone(w.values), problems: maps.Clone(w.problems)}
	for _, name := range names {
		delete(left.values, name)
		delete(left.problems, name)
	}
	return left
}

// problem returns that of the first key which has one, or nil.
func (w wish) problem() error {
	if len(w.problems) == 0 {
		return nil
	}
	name := slices.Min(slices.Collect(maps.Keys(w.problems)))
	if _, isMissing := errors.AsType[*translate.MissingError](w.problems[name]); isMissing {
		return fmt.Errorf("%s: %w. The volume keeps what it has, since CSI cannot unset a parameter", keyName(name), w.problems[name])
	}
	return fmt.Errorf("%s: %w", keyName(name), w.problems[name])
}

func keyName(name string) string { return wellknown.ClassMutablePrefix + name }

// changed returns the names whose value the driver is not known to have.
func (w wish) changed(applied translate.Applied) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(w.values)) {
		if value, isKnown := applied.Values[name]; !isKnown || value != w.values[name] {
			names = append(names, name)
		}
	}
	return names
}

// dropped returns the names that were applied, and that the class no longer has.
func dropped(keys map[string]string, applied translate.Applied) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(applied.Values)) {
		if _, stays := keys[name]; !stays {
			names = append(names, name)
		}
	}
	return names
}

// only returns the values to send so that, of the changed names, only one is tried.
func (w wish) only(name string, applied translate.Applied) map[string]string {
	values := maps.Clone(w.values)
	for _, other := range w.changed(applied) {
		if other != name {
			delete(values, other)
		}
	}
	return values
}
