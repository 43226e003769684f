import java.util.stream.IntStream;

/** Keeps the compilers and the garbage collector busy on several threads. */
public class Churn {
    public static void main(String[] arguments) {
        int rounds = Integer.parseInt(arguments[0]);
        System.out.println(IntStream.range(0, 4).parallel().mapToLong(seed -> {
            var counts = new java.util.HashMap<String, Long>();
            for (int n = 0; n < rounds; n++) {
                counts.merge("key" + (n * 31 + seed) % 5003, (long) n, Long::sum);
            }
            return counts.values().stream().mapToLong(Long::longValue).sum();
        }).sum());
        System.gc();
    }
}
