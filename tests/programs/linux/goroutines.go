// Busy goroutines that only the runtime's preemption signal can stop for garbage collection.
package main

import (
	"fmt"
	"runtime"
)

func main() {
	results := make(chan uint64)
	for seed := uint64(0); seed < 200; seed++ {
		go func(state uint64, rounds int) {
			for n := 0; n < rounds; n++ {
				state = state*6364136223846793005 + 1
			}
			results <- state
		}(seed, 10000+int(seed%50/49)*20000000)
	}
	sum := uint64(0)
	for n := 0; n < 200; n++ {
		sum += <-results
		if n%40 == 0 {
			runtime.GC()
		}
	}
	fmt.Println(sum)
}
