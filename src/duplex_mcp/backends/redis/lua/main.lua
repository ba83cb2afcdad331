-- Run the operation, and mail its news. Wake-ups for the caller's own readers go back with the result.

local result = operations[ARGV[2]](unpack(ARGV, 3))
for worker, readers in pairs(wakes) do
  if worker ~= me and is_alive(worker) then post(worker, 'wake', table.concat(readers, ' ')) end
end
for _, worker in ipairs(closed[1] and call('ZRANGE', key('workers'), 0, -1) or {}) do
  if is_alive(worker) then post(worker, 'closed', table.concat(closed, ' ')) end
end
return {result or false, table.concat(wakes[me] or {}, ' ')}
