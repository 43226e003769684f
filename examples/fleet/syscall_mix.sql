SELECT
    name,
    count(*) AS calls,
    count(*) FILTER (WHERE failed) AS errors,
    count(kernel_instructions) AS traced,
    coalesce(sum(kernel_instructions), 0) AS kernel_instructions
FROM syscalls
GROUP BY name
ORDER BY calls DESC, name
