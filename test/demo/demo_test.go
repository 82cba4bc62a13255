package main

import "testing"

func TestEveryStepOfTheDemoHappens(t *testing.T) {
	t.Parallel()
	if err := run(t.Context(), t.Output(), false); err != nil {
		t.Fatal(err)
	}
}
