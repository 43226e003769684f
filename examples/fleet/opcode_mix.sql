SELECT opcode, sum(executed) AS count, count(DISTINCT trace_id) AS traces
FROM instructions JOIN counts USING (trace_id, instruction)
GROUP BY opcode
ORDER BY 2 DESC, opcode
